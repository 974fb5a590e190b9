"""The header that every model card starts with."""

from oncontour_models.bundles.bundle import Bundle


def render_card_header(bundle: Bundle, rows: dict[str, str]) -> list[str]:
    """Return the header as lines of Markdown, with `rows` added to its table."""
    manifest, task = bundle.manifest, bundle.manifest.task
    pixel, step = task.validity.pixel_spacing_mm, task.validity.slice_step_mm
    planes = " or ".join(task.validity.planes)
    modalities = " and ".join(spec.modality for spec in task.inputs)
    facts = {
        "Draws": f"{', '.join(task.structures)} on {task.site} {modalities}",
        "Takes": f"Pixels of {pixel.low:g} to {pixel.high:g} mm, in {planes} "
        f"slices {step.low:g} to {step.high:g} mm apart",
        **rows,
        "Licence": manifest.licence,
        "SHA-256": f"`{bundle.sha256}`",
    }
    return [
        f"# {manifest.name} {manifest.version}",
        "",
        "This is not a medical device. A clinician must review every contour.",
        "",
        "| | |",
        "|---|---|",
        *(f"| {name} | {fact} |" for name, fact in facts.items()),
    ]
