"""File mutations. Each function draws one, and returns it with its description."""

import copy
import struct

from pydicom.datadict import keyword_for_tag

_DECIMALS = ("0", "-1", "0.5", "2", "7", "1e9", "1e-9", "1e308", "nan", "inf", "1,5", "x", " ")
_INTEGERS = (0, 1, 2, 3, 8, 9, 11, 12, 15, 16, 20, 21, 22, 32, 64, 30000, 65535)
_TEXTS = (
    *("OTHER", "a\\b", "\0", "\x1b$B", "\xff\xfe", "x" * 300, "1.2.3.9", "1.2.3.4.11"),
    *("MONOCHROME1", "PALETTE COLOR", "RGB", "ISO_IR 192", "\\ISO 2022 IR 87", "MGML"),
    *("DERIVED\\SECONDARY", "LOCALIZER", "POINT", "OPEN_PLANAR", "CLOSED_PLANAR", "GTV", "AI_HINT"),
)
_UIDS = (
    *(f"1.2.840.10008.5.1.4.1.1.{end}" for end in ("2", "2.1", "4", "7", "481.3", "66.4")),
    *(f"1.2.840.10008.1.2{end}" for end in ("", ".1", ".1.99", ".2", ".5", ".4.70", ".4.80")),
    *("1.2.840.10008.1.2.4.90", "1.2.840.10008.1.2.4.100", "1.2.3.9", "1.2.3.4.11", "a\\b", "\xff"),
)
_VRS = (b"UN", b"OB", b"US", b"SS", b"FD", b"DS", b"IS", b"LO", b"UI", b"PN", b"AT", b"SQ", b"ZZ")


def corrupt_bytes(rng, size):
    index = rng.randrange(size)
    count = rng.choice([1, 2, 4, 16, 200])
    mutation_type = rng.choice(["flip", "flip", "flip", "set", "zero", "noise", "drop", "insert"])
    bit, noise = 1 << rng.randrange(8), rng.randbytes(count)

    def mutate(content):
        before, after = content[:index], content[index:]
        return (
            before
            + {
                "flip": bytes(byte ^ bit for byte in after[:1]) + after[1:],
                "set": noise[:1] + after[1:],
                "zero": bytes(len(after[:count])) + after[count:],
                "noise": noise[: len(after)] + after[count:],
                "drop": after[count:],
                "insert": noise + after,
            }[mutation_type]
        )

    return mutate, f"{mutation_type} at byte {index}"


def truncate_file(rng, size):
    """An interrupted copy is short or, if its space was preallocated, ends in zeros."""
    index, padded = rng.randrange(size), rng.random() < 0.3

    def mutate(content):
        return content[:index].ljust(len(content) * padded, b"\0")

    return mutate, f"{'zeros from' if padded else 'cut at'} byte {index}"


def edit_attribute(rng, template):
    """The mutation applies to any parsed file that has the same elements as `template`."""
    locations = list(_iterate_elements([*template.meta, *template.body]))
    tag = rng.choice(sorted({element.tag for element, _ in locations}))
    selected = [number for number, (element, _) in enumerate(locations) if element.tag == tag]
    selected = selected if rng.random() < 0.3 else [rng.choice(selected)]
    old = locations[selected[0]][0]
    mutation_type = rng.choice(["remove", "empty", "vr", "twice", *["value"] * 4])
    new, vr = _draw_value(rng, old, template.byte_order), rng.choice(_VRS)

    def mutate(file):
        file = copy.deepcopy(file)
        locations_in_file = [*_iterate_elements(file.meta), *_iterate_elements(file.body)]
        for element, siblings in (locations_in_file[number] for number in selected):
            index = next(n for n, sibling in enumerate(siblings) if sibling is element)
            if mutation_type == "remove":
                del siblings[index]
            elif mutation_type == "twice":
                siblings.insert(index + 1, type(element)(tag, element.vr, new))
            elif mutation_type == "vr" and isinstance(element.value, bytes):
                element.vr = vr
            else:
                element.value = element.value[:0] if mutation_type == "empty" else new
        return file

    detail = {"vr": vr, "value": new, "twice": new}.get(mutation_type, "")
    return mutate, f"{keyword_for_tag(tag) or hex(tag)}: {mutation_type} {str(detail)[:60]}"


def _iterate_elements(elements):
    for element in elements:
        yield element, elements
        for item in element.value if isinstance(element.value, list) else ():
            if isinstance(item, list):
                yield from _iterate_elements(item)


def _draw_value(rng, element, order):
    old = element.value
    if isinstance(old, list):
        return rng.choice([old[1:], old[:-1], old[::-1], old + old[-1:]])
    if element.vr in (b"US", b"SS"):
        return struct.pack(f"{order}H", rng.choice(_INTEGERS)) * rng.choice([1] * 9 + [2])
    if element.vr in (b"OB", b"OW"):
        return rng.choice([old[:-2], old[:-18], old + bytes(18), old * 2])
    if element.vr in (b"DS", b"IS"):
        parts = old.decode().split("\\")
        index = rng.randrange(len(parts))
        perturbed = f"{float(parts[index]) + rng.choice([-6, -3, -1, -0.01, 0.001, 1, 3, 50]):g}"
        parts[index : index + 1] = rng.choice(
            [[perturbed], [perturbed], [rng.choice(_DECIMALS)], [], [perturbed] * 2]
        )
        new = "\\".join(parts)
    else:
        new = rng.choice(_UIDS if element.vr == b"UI" else _TEXTS)
    return new.encode("latin-1") + b" " * (len(new) % 2)
