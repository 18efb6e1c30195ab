"""miles' flags that cannot change what is learnt, by the reason."""

NEEDLESS = {
    "The model's config.json decides": """
        --swiglu --squared-relu --disable-bias-linear --add-qkv-bias --qk-layernorm --normalization
        --group-query-attention --position-embedding-type --use-rotary-position-embeddings --rotary-percent
        --untie-embeddings-and-output-weights --make-vocab-size-divisible-by --max-position-embeddings
        --moe-layer-freq --moe-router-score-function --moe-router-pre-softmax --moe-router-num-groups
        --moe-router-group-topk --moe-router-enable-expert-bias --moe-token-drop-policy --moe-shared-expert-gate
        --multi-latent-attention --q-lora-rank --kv-lora-rank --qk-head-dim --qk-pos-emb-head-dim --v-head-dim
        --rotary-scaling-factor --mscale --mscale-all-dim --rotary-interleaved --rope-type --use-rope-scaling
        --rope-scaling-factor --post-self-attn-layernorm --post-mlp-layernorm --apply-layernorm-1p --seq-length
        --attention-output-gate --use-gated-attention --mtp-num-layers --model-name --padded-vocab-size
    """,
    "A run saves and resumes in its own folder": """
        --no-save-optim --no-load-optim --no-load-rng --no-save-rng --save-hf --ckpt-format --save-retain-interval
    """,
    "Milepost has its own metrics and checks": """
        --log-* --save-debug-* --tb-* --ci-* --check-*-equal --rollout-health-check-* --get-mismatch-metrics
        --use-rollout-entropy
    """,
    "They change only the speed or the rounding": """
        --deterministic-mode --update-weight-transfer-mode --train-memory-margin-bytes --qkv-format --offload*
        --no-offload-* --data-pad-size-multiplier --attn-implementation --recompute-loss-function
        --lora-sync-from-tensor --lora-base-cpu-backup --no-sglang-lora-* --disable-weights-backuper
        --pause-generation-mode --async-max-concurrent-samples
    """,
}
