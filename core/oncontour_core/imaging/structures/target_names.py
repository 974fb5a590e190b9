"""What an ROI's name says about it, by the target nomenclature of AAPM TG-263 (section 8.2)."""

import re
from dataclasses import dataclass
from enum import IntEnum


class TargetKind(IntEnum):
    """How directly a name denotes the primary GTV. A lower value is preferred."""

    GTV = 0
    """`GTVp`, `GTV-1`, `GTVp_6000`: at most a classifier, a lesion number and a dose."""
    QUALIFIED_GTV = 1
    """`GTV_Lung`, `GTV_PET`, `RUL_GTV`."""
    INTERNAL_GTV = 2
    """`IGTV`, which includes the tumour's motion."""
    TUMOUR = 3
    """`Tumour`, `Lesion`, `GTVp+n`: it may be the primary GTV, but does not say so."""
    UNKNOWN = 4
    OTHER = 5
    """Nodes, other target volumes, organs, margins and drafts."""


@dataclass(frozen=True, order=True)
class TargetName:
    """A parsed name. Of two names for one lesion, the one that sorts first is preferred."""

    kind: TargetKind
    is_unclassified: bool = True
    """Whether it lacks the classifier `p` of a primary tumour."""
    has_dose: bool = False
    lesion_number: int = 0
    """0 if the name has none."""


def _compile_words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\b({pattern})\b")


_GTV = re.compile(
    r"(?P<prefix>.*?)\b(?P<internal>i ?)?gtv ?"
    r"(?P<primary>(p|t|nx|prim|primary|tumou?r)\b)? ?"
    r"(0?(?P<number>[1-9])\b(?! (d|gy|x)\b))? ?"
    r"(?P<suffix>.*)"
)
_DOSE = re.compile(r"\d{2,}( \d+)?( c?gy)?( x \d+)?")
_NODES = _compile_words(r"(i?gtv)?(n[dlr]?|nd[lr]|ln|rpn|nodes?|nodal|lymph\w*)")
_DERIVED = _compile_words(
    r"i?gtv(sb|par|v|vas)|\d+ [cm]m|ring|shell|margin|expanded|opt|opti|"
    r"minus|sub|without|excl|old|unused|ai (hint|include|exclude|none|refused|failed)"
)
_OTHER_TARGET = _compile_words(r"\w?[cp]tv\w*|itv\w*|pgtv\w*|prv")
_ORGAN = _compile_words(
    r"body|external|skin|couch\w*|bolus|lungs?|heart|o?esophagus|"
    r"(spinal ?)?(cord|canal)|trachea|bronch\w+|aorta|chest ?wall|ribs?|liver|stomach|kidneys?|"
    r"brain(stem)?|parotids?|mandible|eyes?|lens|optic\w*|breasts?|bladder|rectum"
)
_TUMOUR = _compile_words(r"tumou?r|lesion|primary|mass|nodule")
_SOURCE_IMAGE = _compile_words(r"pe?t|mri?|ct|4 d|mip|suv")


def parse_target_name(name: str) -> TargetName:
    """Parse the ROI name `name`. Case and separators do not matter."""
    lower_name, words = name.strip().casefold(), _split_words(name)
    # TG-263 starts a helper structure with `z` or `_`. `GTV+5` has a margin.
    if re.search(r"^(_|z+[\W_]*i?gtv|z+_)|\+ ?\d", lower_name) or _DERIVED.search(words):
        return TargetName(TargetKind.OTHER)
    match = _GTV.fullmatch(words)
    if _NODES.search(words):
        return TargetName(TargetKind.TUMOUR if match and match["primary"] else TargetKind.OTHER)
    if _OTHER_TARGET.search(match["prefix"] if match else words):
        return TargetName(TargetKind.OTHER)
    if match is None:
        if _TUMOUR.search(words):
            return TargetName(TargetKind.TUMOUR)
        return TargetName(TargetKind.OTHER if _ORGAN.search(words) else TargetKind.UNKNOWN)
    if _ORGAN.search(match["prefix"]):  # `Lungs-GTV` is a subtraction, and `Lung_GTV` may be one
        is_subtraction = re.search(r"- ?i?gtv", lower_name)
        return TargetName(TargetKind.OTHER if is_subtraction else TargetKind.TUMOUR)
    has_dose = bool(_DOSE.fullmatch(match["suffix"]))
    kind = TargetKind.GTV
    if match["internal"]:
        kind = TargetKind.INTERNAL_GTV
    elif match["prefix"] or (match["suffix"] and not has_dose):
        kind = TargetKind.QUALIFIED_GTV
    return TargetName(kind, not match["primary"], has_dose, int(match["number"] or 0))


def has_source_image_suffix(name: str) -> bool:
    """Whether `name` says on which image it was drawn, as `GTV_PET` does."""
    return bool(_SOURCE_IMAGE.search(_split_words(name)))


def _split_words(name: str) -> str:
    """`GTVp1_6000` becomes `gtvp 1 6000`."""
    return " ".join(re.findall(r"[^\W\d_]+|\d+", name.casefold()))
