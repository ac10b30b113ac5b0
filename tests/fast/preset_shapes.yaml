# The sizes that `check` reads, model-transcribed from public copies of these checkpoints' configs.
# Some copies were partial. GLM-5.1's list of modules is shortened.
meta-llama/Llama-3.1-8B-Instruct:
  config.json: {model_type: llama, hidden_size: 4096, max_position_embeddings: 131072, num_hidden_layers: 32,
    vocab_size: 128256}
z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat:
  config.json:
    model_type: qwen3
    architectures: [DFlashDraftModel]
    block_size: 10
    dflash_config:
      target_layer_ids: [1, 8, 15, 22, 29]
    hidden_size: 4096
    intermediate_size: 12288
    max_position_embeddings: 40960
    num_attention_heads: 32
    num_hidden_layers: 5
    num_key_value_heads: 8
    vocab_size: 128256
deepseek-ai/DeepSeek-V3.2:
  config.json:
    model_type: deepseek_v32
    hidden_size: 7168
    kv_lora_rank: 512
    max_position_embeddings: 163840
    moe_intermediate_size: 2048
    n_routed_experts: 256
    num_nextn_predict_layers: 1
    qk_rope_head_dim: 64
    quantization_config:
      weight_block_size: [128, 128]
deepseek-ai/DeepSeek-V4-Flash:
  config.json:
    model_type: deepseek_v4
    head_dim: 512
    hidden_size: 4096
    max_position_embeddings: 1048576
    moe_intermediate_size: 2048
    n_routed_experts: 256
    num_attention_heads: 64
    num_key_value_heads: 1
    num_nextn_predict_layers: 1
    quantization_config:
      weight_block_size: [128, 128]
zai-org/GLM-4.7-FP8:
  config.json: {model_type: glm4_moe, head_dim: 128, hidden_size: 5120, max_position_embeddings: 202752,
    moe_intermediate_size: 1536, num_attention_heads: 96, n_routed_experts: 160, num_key_value_heads: 8,
    num_nextn_predict_layers: 1}
zai-org/GLM-5.1-FP8:
  config.json:
    model_type: glm_moe_dsa
    head_dim: 64
    hidden_size: 6144
    kv_lora_rank: 512
    max_position_embeddings: 202752
    moe_intermediate_size: 2048
    n_routed_experts: 256
    num_attention_heads: 64
    num_nextn_predict_layers: 1
    qk_rope_head_dim: 64
    quantization_config:
      modules_to_not_convert: [lm_head, model.layers.78.eh_proj]
mistralai/Mistral-Small-4-119B-2603:
  config.json:
    model_type: mistral3
    text_config: {model_type: mistral4, hidden_size: 4096, vocab_size: 131072}
mistralai/Mistral-Small-4-119B-2603-eagle:
  params.json:
    dim: 4096
    vocab_size: 131072
    yarn: {alpha: 1}
openai/gpt-oss-20b:
  config.json: {model_type: gpt_oss, hidden_size: 2880, max_position_embeddings: 131072, num_hidden_layers: 24,
    vocab_size: 201088}
z-lab/gpt-oss-20b-DFlash:
  config.json:
    model_type: gpt_oss
    architectures: [DFlashDraftModel]
    block_size: 8
    dflash_config:
      target_layer_ids: [1, 6, 11, 16, 21]
    head_dim: 64
    hidden_size: 2880
    intermediate_size: 7680
    num_attention_heads: 64
    num_hidden_layers: 8
    num_key_value_heads: 8
    vocab_size: 201088
