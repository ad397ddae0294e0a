"""`verify`'s figures for several heads on one body, which runs once."""

from logitsurgery.surgery.checkpoint.folder import open_checkpoint
from logitsurgery.surgery.checkpoint.vocabulary import load_vocabulary
from logitsurgery.surgery.corpus.corpus import CONTEXT
from logitsurgery.surgery.inference.runner import Placement
from logitsurgery.surgery.keepset.pins import stop_tokens
from logitsurgery.surgery.scoring.gates import Limits
from logitsurgery.surgery.scoring.reference import from_model
from logitsurgery.surgery.scoring.tested import Tested, today
from logitsurgery.surgery.scoring.texts import TextOptions, choose_text
from logitsurgery.surgery.verify.candidate import from_checkpoint
from logitsurgery.surgery.verify.checks.findings import Findings
from logitsurgery.surgery.verify.verdict.judge import Case, reach_verdict
from logitsurgery.surgery.verify.verdict.setup import Setup


class Scorer:
    def __init__(self, model, corpus, positions, prompts=0, new_tokens=1):
        source, self.placement = open_checkpoint(model), Placement.choose()
        self.vocabulary = load_vocabulary(source)
        self.stop_ids = sorted(stop_tokens(source, self.vocabulary))
        options = TextOptions(list(corpus), positions, prompts=prompts, new_tokens=new_tokens)
        text = choose_text(options, source, self.vocabulary, CONTEXT, None)
        self.reference = from_model(source, self.vocabulary.fingerprint, text, self.stop_ids, self.placement)

    def __call__(self, checkpoint):
        candidate = from_checkpoint(open_checkpoint(checkpoint), self.reference, True, self.stop_ids, self.placement)
        assert not candidate.findings.problems, candidate.findings.problems
        tested = Tested(kind=candidate.kind, date=today())
        case = Case(
            setup=Setup(candidate=str(checkpoint), reference=self.reference.model, tested=tested),
            reference=self.reference,
            candidate=candidate,
            keepset=None,
            vocabulary=self.vocabulary,
            findings=Findings(),
            limits=Limits(),
            device=self.placement.device,
        )
        return reach_verdict(case)
