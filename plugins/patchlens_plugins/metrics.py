"""Built-in metrics."""

from torch import Tensor

from patchlens import Metric, Output


def logit_diff(output: Output) -> Tensor:
    """The answer's logit, less the wrong answer's."""
    return output.logit(output.answer) - output.logit(output.wrong_answer)


def logprob(output: Output) -> Tensor:
    """The log-probability of the answer's first token."""
    return output.logprob(output.answer)


def logprob_whole(output: Output) -> Tensor:
    """The log-probability of the whole answer, however many tokens it has."""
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
    """1 if the top token is the answer's first token, else 0."""
    return (output.logits.argmax(-1) == output.answer[:, None]).float()


METRICS = [Metric(compute.__name__, compute) for compute in (logit_diff, logprob, prob, loss, kl, accuracy)]
METRICS.append(Metric("logprob_whole", logprob_whole, whole_answer=True))
