"""DeBERTa v1, v2 and v3."""

from jaxops.models._deberta import heads, model

MODELS = (
    model.DebertaModel,
    heads.DebertaForSequenceClassification,
    heads.DebertaForTokenClassification,
    heads.DebertaForQuestionAnswering,
    heads.DebertaForMaskedLM,
)
