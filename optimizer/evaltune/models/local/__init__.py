"""Small models on this machine's CPU, behind the OpenAI API, with no account and no key to set up."""

from evaltune.models.local.server import (
    DEFAULT_EMBEDDING_MODEL,
    LocalServer,
    check_installed,
    label_grammar,
    serve,
    serve_embeddings,
)

__all__ = ["DEFAULT_EMBEDDING_MODEL", "LocalServer", "check_installed", "label_grammar", "serve", "serve_embeddings"]
