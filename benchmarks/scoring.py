"""`verify`'s figures for several heads on one body, which runs once."""

from logitsurgery.surgery.checkpoint.folder import open_checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import load_vocabulary
from logitsurgery.surgery.corpus.corpus import CONTEXT
from logitsurgery.surgery.inference.runner import Placement
from logitsurgery.surgery.keepset.pins import stop_tokens
from logitsurgery.surgery.options.measuring import VerifyOptions
from logitsurgery.surgery.verify.candidates.facts import unscored
from logitsurgery.surgery.verify.candidates.pruned import run_checkpoint
from logitsurgery.surgery.verify.evidence import Findings
from logitsurgery.surgery.verify.reference import from_model
from logitsurgery.surgery.verify.scoring import score
from logitsurgery.surgery.verify.texts import choose_text
from logitsurgery.surgery.verify.verdict import reach_verdict


class Scorer:
    def __init__(self, model, corpus, positions, prompts=0, new_tokens=1):
        source, self.placement = open_checkpoint(model), Placement.choose()
        self.vocabulary = load_vocabulary(source)
        self.stop_ids = sorted(stop_tokens(source, self.vocabulary))
        self.options = VerifyOptions(
            model, corpus=list(corpus), max_tokens=positions, prompts=prompts, new_tokens=new_tokens
        )
        text = choose_text(self.options, source, self.vocabulary, CONTEXT)
        self.reference = from_model(source, self.vocabulary.fingerprint, text, self.stop_ids, self.placement)

    def __call__(self, checkpoint):
        candidate = run_checkpoint(open_checkpoint(checkpoint), self.reference, True, self.stop_ids, self.placement)
        assert not candidate.findings.problems, candidate.findings.problems
        evidence = unscored(self.options, str(checkpoint), "pruned", Findings())
        return reach_verdict(
            score(self.options, evidence, self.reference, candidate, None, self.vocabulary), self.options
        )
