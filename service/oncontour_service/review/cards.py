"""A model card as a tree of allowed elements. Cards are untrusted, so raw HTML stays text."""

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from pydantic import BaseModel

from oncontour_models.bundles.bundle import CARD_FILE, Bundle

_MAX_CHARACTERS = 200_000
_ALLOWED_TAGS = {"p", "ul", "ol", "li", "strong", "em", "table", "thead", "tbody", "tr", "th", "td"}


class Element(BaseModel):
    """An HTML element without attributes."""

    tag: str
    children: list["Element | str"]


def parse_model_card(bundle: Bundle) -> Element:
    """Parse the first 200,000 characters of the bundle's Markdown card."""
    text = "This model has no card."
    if (path := bundle.directory / CARD_FILE).is_file():
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_MAX_CHARACTERS)
    tree = SyntaxTreeNode(MarkdownIt("js-default", {"maxNesting": 20}).parse(text))
    return Element(tag="div", children=list(map(_convert_node, tree.children)))


def _convert_node(node: SyntaxTreeNode) -> Element | str:
    """Links and images are reduced to their text."""
    if node.type in ("code_inline", "fence", "code_block"):
        return Element(tag="code" if node.type == "code_inline" else "pre", children=[node.content])
    if not (node.children or node.nester_tokens):
        return node.content or " "
    tag = "h3" if node.type == "heading" else node.tag if node.tag in _ALLOWED_TAGS else "span"
    return Element(tag=tag, children=list(map(_convert_node, node.children)))
