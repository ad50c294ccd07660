"""A component for one slot of the EM loop, and a complete algorithm."""

from latentmc.estimators.base import Algorithm, Cost, Step
from latentmc.estimators.check import checked
from latentmc.estimators.em.slots import Amount


class Doubling(Amount):
    """Double the number of draws in each iteration."""

    def review(self, run, proposal, maximise):
        run.size *= 2
        return proposal


class StayPut(Algorithm):
    """Return the start `phi` as the estimate, for use as a baseline."""

    def cost(self, problem, s):
        return Cost(seconds=0.01, megabytes=1)

    def fit(self, problem, phi, s, rng):
        fit = checked(problem, phi)  # standard errors and a status, from the distance to the MLE
        fit.draws, fit.trace = 0, [Step(phi, 0), Step(phi, 0)]
        return fit
