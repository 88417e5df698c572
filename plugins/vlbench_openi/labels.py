"""The mapping from a report's MeSH terms to the 14 findings."""

from collections.abc import Iterable, Mapping

MESH_HEADINGS: Mapping[str, tuple[str, ...]] = {
    "Atelectasis": ("Pulmonary Atelectasis",),
    "Cardiomegaly": ("Cardiomegaly",),
    "Effusion": ("Pleural Effusion", "Pericardial Effusion"),
    "Infiltration": ("Infiltrate",),
    "Mass": ("Mass",),
    "Nodule": ("Nodule",),
    "Pneumonia": ("Pneumonia",),
    "Pneumothorax": ("Pneumothorax",),
    "Consolidation": ("Consolidation",),
    "Edema": ("Pulmonary Edema",),
    "Emphysema": ("Emphysema", "Pulmonary Emphysema"),
    "Fibrosis": ("Fibrosis", "Pulmonary Fibrosis"),
    "Pleural_Thickening": ("Thickening",),
    # The published labels omit both headings, so they have no positive Hernia case.
    "Hernia": ("Hernia, Hiatal", "Hernia, Diaphragmatic"),
}


def extract_findings(mesh_terms: Iterable[str]) -> tuple[str, ...]:
    """Return the findings that match the heading of any term in `mesh_terms`.

    The heading of `Nodule/lung/left` is `Nodule`. Qualifiers are ignored.
    """
    term_headings = {term.partition("/")[0].strip() for term in mesh_terms}
    return tuple(
        finding
        for finding, headings in MESH_HEADINGS.items()
        if not term_headings.isdisjoint(headings)
    )
