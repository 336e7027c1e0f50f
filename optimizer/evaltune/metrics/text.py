"""BLEU and ROUGE-L, from sacreBLEU and rouge-score."""

import asyncio
from importlib.util import find_spec
from types import SimpleNamespace

from evaltune.errors import InputError
from evaltune.extras import install_advice
from evaltune.metrics.exact import ExactMetric
from evaltune.metrics.metric import Attempt, Grade
from evaltune.metrics.tokens import spaced, words
from evaltune.models.catalog import Catalog
from evaltune.spec.schema.metrics import StandardSpec

_PACKAGES = {"bleu": "sacrebleu", "rouge": "rouge_score"}


class TextMetric(ExactMetric):
    def __init__(self, spec: StandardSpec, catalog: Catalog) -> None:
        super().__init__(spec)
        if not find_spec(_PACKAGES[spec.metric]):
            raise InputError(
                f"{catalog.file.source}: the metric {spec.metric} needs the 'text' extra. {install_advice('text')}"
            )
        self._measure = _bleu if spec.metric == "bleu" else _rouge

    async def compare(self, attempt: Attempt) -> Grade:
        expected, answer = self.normalized(self.expected(attempt.turn)), self.normalized(attempt.answer.text)
        if answer == expected:
            return Grade(1.0)
        # The imports are slow, and ROUGE takes time in the square of the length.
        score = await asyncio.to_thread(self._measure, expected, answer)
        # A perfect BLEU comes out a hair above 100.
        return Grade(min(1.0, max(0.0, score)))


def _bleu(expected: str, answer: str) -> float:
    from sacrebleu import sentence_bleu

    return float(sentence_bleu(spaced(answer), [spaced(expected)], smooth_method="exp", tokenize="13a").score) / 100


def _rouge(expected: str, answer: str) -> float:
    from rouge_score.rouge_scorer import RougeScorer

    # The library's own tokenizer keeps only a-z and digits, so that any answer in Greek would score 0.
    scorer = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=words))
    return float(scorer.score(expected, answer)["rougeL"].fmeasure)
