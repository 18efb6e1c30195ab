# Qwen3-4B on one node of 8 GPUs, which the trainer and SGLang take turns on.
model:
  source: Qwen/Qwen3-4B
  sizes:
    model_type: qwen3
    architectures: [Qwen3ForCausalLM]
    num_hidden_layers: 36
    hidden_size: 2560
    intermediate_size: 9728
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    attention_bias: false
    vocab_size: 151936
    tie_word_embeddings: true
    max_position_embeddings: 40960
data:
  source: zhuzilin/dapo-math-17k
prompt:
  instruction: Please reason step by step, and put your final answer within \boxed{}.
reward: deepscaler
algorithm: {name: grpo, clip: 0.2, clip_high: 0.28}
rollout: {engine: sglang, engine_devices: 2, prompts: 32, samples: 8, max_tokens: 8192}
train: {steps: 3000, lr: 1.0e-6, tokens_per_device: 9216, recompute: true}
parallel: {tp: 2}
cluster: {nodes: 1, devices: 8, device: cuda}
eval:
  aime-2024: {source: zhuzilin/aime-2024, samples: 16, max_tokens: 16384}
