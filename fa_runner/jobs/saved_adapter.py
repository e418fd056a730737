"""What a finished run puts into its `adapter/`, for peft to load."""

from collections.abc import Mapping

from torch import Tensor

from fa_runner.models.published import adapter_folder, heads, label_rows, look_up, lora
from fa_runner.training.setup.assembly import Assembly


def can_be_saved(parts: Assembly) -> bool:
    return (parts.recipe["adapters"] or {}).get("saved") is not None


def adapter_files(
    parts: Assembly, last: Mapping[str, Tensor], best: Mapping[str, Tensor]
) -> dict[str, bytes]:
    """`best` has the reported epoch's weights, but for the frozen ones, which `last` has too."""
    recipe = parts.recipe
    spec = recipe["config"]["model"]
    published = look_up(spec)
    assert published is not None
    saved = recipe["adapters"]["saved"]
    weights = {**last, **best}
    inside_saved = tuple(f"{name}." for name in saved)
    whole = {key: tensor for key, tensor in weights.items() if key.startswith(inside_saved)}
    config = recipe["adapters"]["config"] | {
        "base_model_name_or_path": published.adapter.base if published.adapter else spec["arch"],
        "modules_to_save": saved or None,
        "inference_mode": True,
    }
    output = list(heads.output_layers(parts.model))
    has_output = not set(saved).isdisjoint(output)
    rows: dict[str, Tensor] = {}
    if prompt := recipe["encoding"].get("prompt"):
        rows, entries = label_rows.as_adapter(parts.model, weights, prompt["tokens"], config)
        config |= entries
    record = {
        "classes": (recipe["classes"] or []) if has_output else None,
        "label_rows": output[0] if rows else None,
        "base_digest": published.base_digest(),
        "names_digest": adapter_folder.names_digest(recipe["classes"]),
        "fingerprint": recipe["fingerprint"],
        "holdout": recipe["holdout"],
    }
    traces = [*recipe["lineage"], *filter(None, [recipe["trained_on"]])]
    tensors = lora.factors_in(weights) | whole | rows
    return adapter_folder.contents(config, tensors, record, traces)
