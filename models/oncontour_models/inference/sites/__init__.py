"""Rules that depend on the anatomical site. A new site is one module and one table entry."""

from oncontour_models.bundles.manifest import Modality, Task
from oncontour_models.inference.sites.generic import Site
from oncontour_models.inference.sites.lung import LungSite

_SITES: dict[tuple[str, Modality], Site] = {("lung", "CT"): LungSite()}


def get_site(task: Task) -> Site:
    """Return the rules for `task`'s site and modality; the generic ones if it has none."""
    return _SITES.get((task.site, task.modality), Site())
