"""Every causal architecture of transformers as a tiny model with the real one's features."""

import copy
import inspect
import math

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PretrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

NAMES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LAYERS, WIDTH, WINDOW, VOCABULARY, EOS = 4, 64, 20, 320, 1
_MOST_WEIGHTS = 2 * 10**7


def _each(value, names):
    return dict.fromkeys(names.split(), value)


# For the settings that a config has, and that are on by default.
_SIZES = {
    **_each(LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers num_blocks"),
    **_each(LAYERS, "depth encoder_layers num_decoder_layers num_encoder_layers"),
    **_each(WIDTH, "hidden_size d_model n_embd emb_dim embedding_size embedding_dim lru_width"),
    **_each(WIDTH, "embed_dim out_hidden_size"),
    **_each(
        WIDTH,
        "word_embed_proj_dim input_embedding_size output_embedding_size ple_embed_dim",
    ),
    **_each(96, "intermediate_size ffn_dim ffn_hidden_size dff d_inner dim_ff decoder_ffn_dim"),
    **_each(96, "encoder_ffn_dim dense_intermediate_size intermediate_size_mlp"),
    **_each(96, "first_dense_intermediate_size mlp_only_intermediate_size feed_forward_size"),
    **_each(32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    **_each(32, "shared_experts_intermediate_size moe_shared_expert_intermediate_size"),
    **_each(32, "expert_ffn_hidden_size prompt_mid_dim"),
    **_each(4, "num_attention_heads n_head n_heads num_heads attention_heads index_n_heads"),
    **_each(4, "decoder_attention_heads encoder_attention_heads swa_num_attention_heads"),
    **_each(4, "num_decoder_attention_heads num_encoder_attention_heads indexer_n_heads"),
    **_each(4, "linear_num_value_heads linear_num_heads index_num_heads"),
    **_each(2, "num_key_value_heads swa_num_key_value_heads linear_num_key_heads"),
    **_each(16, "head_dim d_head dim_head kv_channels swa_head_dim v_head_dim global_head_dim"),
    **_each(16, "linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim"),
    **_each(16, "indexer_head_dim kv_lora_rank q_lora_rank o_lora_rank qk_nope_head_dim"),
    **_each(16, "query_pre_attn_scalar hidden_size_per_layer_input router_hidden_size"),
    **_each(8, "qk_rope_head_dim rotary_dim laurel_rank adapter_rank hc_lowrank loop_gate_rank"),
    **_each(8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_each(2, "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k o_groups"),
    **_each(2, "n_group num_expert_group n_groups zero_expert_num"),
    **_each(1, "topk_group first_k_dense_replace"),
    **_each(8, "mamba_d_state state_size ssm_state_size mamba_dt_rank time_step_rank"),
    **_each(8, "mamba_n_heads mamba_num_heads n_mamba_heads"),
    **_each(16, "mamba_d_head mamba_head_dim mamba_headdim mamba_chunk_size chunk_size"),
    **_each(WINDOW, "sliding_window sliding_window_size attention_chunk_size window_size"),
    **_each(WINDOW, "attention_window_size keep_window_size floor_scale log_scaling_n_floor"),
    **_each(WINDOW, "index_topk indexer_budget rel_extent"),
    **_each(256, "max_position_embeddings n_positions n_ctx max_seq_len"),
    **_each(VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    **_each(512, "ngram_vocab_size_base pronunciation_vocab_size shape_vocab_size"),
    **_each(2.0, "attn_logit_softcapping"),
}
# For the settings that a config has, on or not.
_SWITCHES = {
    **_each(0, "bos_token_id pad_token_id decoder_start_token_id"),
    "eos_token_id": EOS,
    "is_decoder": True,
}
# What the tables cannot know: sizes that depend on each other, and features that start off.
_MIXED = ["linear_attention", "full_attention"] * 2
_SLIDING = ["sliding_attention", "full_attention"] * 2
_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW}
_SHARED_KV = {"layer_types": _SLIDING, "num_kv_shared_layers": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_MROPE = {"rope_scaling": _ROPE | {"mrope_section": [2, 3, 3]}}
_OWN = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "layer_types": _SLIDING,
        "rope_parameters": dict.fromkeys(_SLIDING, _ROPE | {"mrope_section": [2, 3, 3]}),
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 3.0},
        "ffn_config": {"hidden_size": WIDTH, "ffn_hidden_size": WIDTH, "moe_top_k": 2},
    },
    "deepseek_v2": _EXPERTS,
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": _EXPERTS | {"layer_types": _SLIDING},
    "falcon_h1": {"mamba_d_ssm": 2 * WIDTH},
    "gemma3n_text": _SHARED_KV,
    "gemma4_text": _SHARED_KV
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _MIXED},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": 8, "moe_topk": 2},
    "hy_v4": {"indexer_types": ["full", "shared"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"kv_source_layers": None, "index_layers": None, "index_num_heads": 2}
    | {"layer_types": ["sliding_attention", "indexed_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "qwen2": _QWEN_WINDOW | {"layer_types": _SLIDING},
    "qwen2_5_vl_text": _MROPE,
    "qwen2_vl_text": _MROPE,
    "qwen3_vl_text": _MROPE,
    "qwen3_moe": _QWEN_WINDOW,
    "qwen4_exp_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": WINDOW, "indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def small_model(name, loader=AutoModelForCausalLM, **options):
    """In float32, with weights so large that a fault in any layer changes the tokens."""
    kind = CONFIG_MAPPING[name]
    config = kind(**copy.deepcopy(_small_settings(kind()) | options))
    with torch.device("meta"):
        weights = loader.from_config(config).num_parameters()
    if weights > _MOST_WEIGHTS:
        raise ValueError("no small config")
    # Only eager attention applies a soft cap.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    torch.manual_seed(0)
    model = loader.from_config(
        config, dtype=torch.float32, **{"attn_implementation": "eager"} if capped else {}
    )
    return randomised(model.eval())


@torch.no_grad()
def randomised(model):
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if isinstance(module, torch.nn.Embedding):
                weight.normal_(std=0.2)
            elif weight.ndim == 1:
                weight.add_(torch.randn_like(weight), alpha=0.2)
            elif weight.ndim > 1 and weight.is_floating_point():
                weight.normal_(std=1.2 / math.sqrt(weight.shape[-1]))
    return model


def _small_settings(default):
    # Derived sizes are left for the config to derive again.
    taken = inspect.signature(type(default).__init__).parameters
    held = {key: value for key, value in vars(default).items() if key in taken}
    depth = getattr(default, "num_hidden_layers", None)
    settings = {}
    for key, value in held.items():
        if isinstance(value, PretrainedConfig):
            settings[key] = _small_settings(value) | {"model_type": value.model_type}
        elif key in _SWITCHES:
            settings[key] = _SWITCHES[key]
        elif key in _SIZES and type(value) in (int, float) and value > 0:
            settings[key] = _SIZES[key]
        elif key.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            settings[key] = VOCABULARY - 1 - len(settings) % 40
        elif isinstance(value, list) and len(value) == depth:
            # One entry per layer. Each kind stays, and the last layer keeps its own.
            kinds = [one for one in dict.fromkeys(value) if one != value[-1]][:3] + value[-1:]
            settings[key] = (kinds * LAYERS)[-LAYERS:]
    if "kv_lora_rank" in settings:  # latent attention has no grouped heads
        settings["num_key_value_heads"] = 4
        settings.pop("head_dim", None)
    return settings | _OWN.get(default.model_type, {})
