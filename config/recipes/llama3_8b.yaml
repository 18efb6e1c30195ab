# Llama 3 8B from random weights, on one node of 8 GPUs. It follows NeMo's pretraining recipe.
model:
  source: generated
  sizes:
    model_type: llama
    architectures: [LlamaForCausalLM]
    num_hidden_layers: 32
    hidden_size: 4096
    intermediate_size: 14336
    num_attention_heads: 32
    num_key_value_heads: 8
    vocab_size: 128256
    tie_word_embeddings: false
    max_position_embeddings: 8192
    rope_theta: 500000.0
    rms_norm_eps: 1.0e-5
    initializer_range: 0.01
corpus:
  source: mock
  # source: /data/corpus_text_document   # .bin and .idx
  # tokenizer: /data/tokenizer.model
  # index_maps: /scratch/index_maps
  length: 8192
  batch: 512
validation: {every: 500, batches: 4}
train:
  steps: 20000   # 84 billion tokens. The schedule and the order of the data follow it, so choose it first.
  lr: 3.0e-4
  schedule: cosine
  min_lr: 3.0e-5
  warmup: 2000
  betas: [0.9, 0.95]
  epsilon: 1.0e-5
  weight_decay: 0.1
  precision: bf16
  # fp8: true
  micro_batch: 1
  save_every: 500
parallel: {cp: 4}   # NeMo has 2, which leaves no room for CUDA on an 80 GB card.
cluster: {nodes: 1, devices: 8, device: cuda}
profile: {first_step: 10}
logging: {tensorboard: true}
