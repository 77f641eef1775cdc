"""Built-in metrics."""

from torch import Tensor

from patchlens import Metric, Output


def logit_diff(output: Output) -> Tensor:
    """The answer's logit, less the wrong answer's, at the first token in which they differ."""
    return output.logit(output.answers) - output.logit(output.wrong_answers)


def logprob(output: Output) -> Tensor:
    """The log-probability of the answer's first token."""
    return output.logprob(output.answers)


def logprob_whole(output: Output) -> Tensor:
    """The log-probability of the whole answer, however many tokens it has."""
    return logprob(output)


def logprob_diff_whole(output: Output) -> Tensor:
    """The log-probability of the whole answer, less that of the whole wrong answer."""
    return logprob(output)


def prob(output: Output) -> Tensor:
    """The probability of the answer's first token."""
    return logprob(output).exp()


def loss(output: Output) -> Tensor:
    """The cross-entropy of the answer's first token."""
    return -logprob(output)


def kl(output: Output) -> Tensor:
    """KL(clean || this), in nats, over the whole vocabulary."""
    return ((output.clean_logprobs - output.logprobs) @ output.clean_logprobs.exp().mT)[..., 0]


def accuracy(output: Output) -> Tensor:
    """1 if greedy decoding gives the whole answer, else 0."""
    return (output.logits.argmax(-1, keepdim=True) == output.answers[:, None]).any(-1).float()


METRICS = [
    *(Metric(compute.__name__, compute) for compute in (logit_diff, logprob, prob, loss, kl)),
    Metric("accuracy", accuracy, whole_answer=True, all_or_nothing=True),
    Metric("logprob_whole", logprob_whole, whole_answer=True),
    Metric("logprob_diff_whole", logprob_diff_whole, whole_answer=True, less_wrong_answer=True),
]
