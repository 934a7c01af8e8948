"""ModernBERT: pre-norm, with rotated queries and keys, windows and a gated feed-forward."""

from jaxops.models._modernbert import heads, model

MODELS = (
    model.ModernBertModel,
    heads.ModernBertForSequenceClassification,
    heads.ModernBertForTokenClassification,
    heads.ModernBertForQuestionAnswering,
    heads.ModernBertForMaskedLM,
)
