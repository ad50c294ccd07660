"""Assessment of a fit against the reference global maximum of its case."""

import hashlib
import json
import math

import pandas as pd

from latentmc import InputError, fit
from latentmc.pipeline.studies.timeout import (
    ReplicateTimeout,
    enforce_timeout,
    install_alarm_handler,
)
from reference.compiled_likelihoods import FINE, FINER
from reference.global_maxima import GlobalMaximum, build_likelihood

LOGLIK_TOLERANCE = 0.1
REFERENCE_TOLERANCE = 0.01  # a larger error in the reference log-likelihood is reported
TIMEOUT_SECONDS = 120  # of wall time; a fit that exceeds it counts as failed
FAULTS = {
    "suboptimal": "reliable status, but 0.1 or more below the maximum",
    "misreported": "reliable status, but the reported log-likelihood is off by 0.1 or more",
    "no maximum": "reliable status, but no finite maximum exists",
    "failed": "unreliable status or timeout, but a maximum exists",
    "wrongly rejected": "raised InputError, but a maximum exists",
    "crashed": "raised another exception",
    "above reference": "exceeded the reference maximum, which was then recomputed from the fit",
    "imprecise reference": "a finer quadrature rule changed the reference by 0.01 or more",
}


class MaximumCache:
    """Global maxima by a hash of each case's data, persisted as JSON lines if `file` is given."""

    def __init__(self, file):
        self.file = file
        lines = file.read_text().splitlines() if file and file.exists() else []
        self.maxima = {key: GlobalMaximum(*maximum) for key, maximum in map(json.loads, lines)}

    def get_maximum(self, case, extra_starts=()):
        text = case.structure + case.family + pd.DataFrame(case.data).to_csv(float_format="%.9g")
        key = hashlib.sha256(text.encode()).hexdigest()[:16]
        if extra_starts or key not in self.maxima:
            self.maxima[key] = build_likelihood(case).find_global_maximum(extra_starts)
            if self.file:
                with self.file.open("a") as file:
                    print(json.dumps([key, self.maxima[key]]), file=file)
        return self.maxima[key]


def assess_fit(case, result, cache):
    """Return the global maximum, the reference ℓ at the estimate, and the fit's `FAULTS` keys."""
    maximum, faults, loglik, error = cache.get_maximum(case), [], math.nan, 0.0
    if isinstance(result, ReplicateTimeout):
        return maximum, loglik, ["failed"] * (maximum.kind == "finite")
    if isinstance(result, Exception):
        if not isinstance(result, InputError):
            return maximum, loglik, ["crashed"]
        return maximum, loglik, ["wrongly rejected"] * (maximum.kind == "finite")
    if result.status.is_reliable and not math.isnan(maximum.loglik):
        estimates = result.parameters.set_index("name")["estimate"].to_dict()
        likelihood = build_likelihood(case)
        loglik, start = likelihood.evaluate_estimates(estimates, FINER)
        error = abs(likelihood.evaluate_estimates(estimates, FINE)[0] - loglik)
        if loglik > maximum.loglik + REFERENCE_TOLERANCE:
            maximum = cache.get_maximum(case, [start])
            faults.append("above reference")
    if not result.status.is_reliable:
        faults += ["failed"] * (maximum.kind == "finite")
    elif maximum.kind == "none":
        faults.append("no maximum")
    else:
        faults += ["suboptimal"] * (not loglik > maximum.loglik - LOGLIK_TOLERANCE)
        faults += ["misreported"] * (not abs(result.loglik - loglik) < LOGLIK_TOLERANCE)
    faults += ["imprecise reference"] * bool(max(error, maximum.error) >= REFERENCE_TOLERANCE)
    return maximum, loglik, faults


def try_fit(case, timeout=TIMEOUT_SECONDS):
    """Return the fit of `case`, or the exception that ended it."""
    try:
        with install_alarm_handler(), enforce_timeout(timeout):
            return fit(case.data, **case.options)
    except (Exception, ReplicateTimeout) as error:
        # A timeout raised inside compiled code becomes the `__cause__` of another exception.
        cause = error
        while cause and not isinstance(cause, ReplicateTimeout):
            cause = cause.__cause__
        return cause or error
