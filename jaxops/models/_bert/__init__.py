"""One post-norm encoder for BERT, RoBERTa, XLM-R, CamemBERT, DistilBERT, ELECTRA and MPNet."""

from jaxops.models._bert import heads, model

MODELS = (
    model.BertModel,
    heads.BertForSequenceClassification,
    heads.BertForTokenClassification,
    heads.BertForQuestionAnswering,
    heads.BertForMaskedLM,
)
