"""The command-line interface. Each command's module is imported only when the command runs."""

import argparse
import gc
import importlib
import os
import sys

COMMAND_MODULES = {"check": "check_model"}  # modules not named after their command
FIT_OPTION_HELP = {
    "formula": 'in the style of lme4: "y ~ x + (1|group)"',
    "family": "gaussian, bernoulli, binomial, poisson, nbinom2 or ordinal",
    "link": "logit (the default) or probit",
    "weights": "the column with the number of trials of a binomial proportion",
    "model": "in place of a formula: normal_mixture, normal_hmm, poisson_hmm, volatility, "
    "autologistic or FILE.py:Class",
    "response": "the response column of --model (default y)",
    "series": "a column that labels independent series, for hidden Markov and volatility models",
    "components": "the number of mixture components or hidden Markov states (default 2)",
    "sd-ratio": "the minimum ratio of a mixture's standard deviations (default 0.05)",
    "algorithm": "auto (the default), laplace, another name, or '{name: saem, step_power: 0.7}'",
    "tolerance": "the target Monte Carlo error, in standard errors (auto: 0.01)",
    "draws": "the maximum number of draws",
    "start": "starting values, such as '{intercept: 1, sd_group: 0.5}'",
    "fix": "parameters to fix at given values, such as '{x: 0}'",
    "against": "a nested model to test against: a formula, or options such as '{fix: {x: 0}}'",
    "reference": "the reference MLE for an EM or MCML fit: independent (the default) or auto",
    "seed": "the random seed (default 1)",
    "effects": "a CSV file to write the random effects to, or else the states' probabilities",
    "states": "a CSV file to write the states' probabilities to, or the volatility with its band",
    "predictions": "a CSV file to write conditional and marginal predictions to",
    "new": "a file of rows to predict, in place of the fitted ones",
    "residuals": "a CSV file to write quantile residuals to",
    "simulate": "a CSV file to write one simulated data set to",
    "plot": "a PNG, PDF or SVG file to draw the intervals, effects and residuals in",
}


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="latentmc",
        description="Monte Carlo maximum likelihood and stochastic EM for latent-variable models.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    add_command("run", "Run the workflow in this directory; takes Snakemake's arguments.")

    fit = add_command("fit", "Fit a model to a CSV, TSV or Parquet file.")
    fit.add_argument("file", metavar="FILE")
    for option, summary in FIT_OPTION_HELP.items():
        fit.add_argument(f"--{option}", help=summary)
    fit.add_argument("--intervals", action="store_true", help="add 95%% profile intervals")
    fit.add_argument("--json", action="store_true", dest="as_json", help="print the result as JSON")

    check = add_command("check", "Test your own model: its shapes, derivatives and samplers.")
    check.add_argument("model_spec", metavar="FILE.py:Class")
    check.add_argument("--data", metavar="FILE", help="a data file (default: simulated data)")
    check.add_argument("--truth", help="parameter values to test at, such as '{scale: 2}'")
    check.add_argument("--n", type=int, default=40, help="the size of simulated data (default 40)")

    verify = add_command("verify", "Recompute a sample of stored rows and report any difference.")
    verify.add_argument("directory", metavar="DIR", help="a results directory, or one study in it")
    verify.add_argument("--sample", type=int, default=20, help="fits per study (default 20)")
    verify.add_argument("--all", action="store_true", dest="all_rows", help="recompute all rows")

    replay = add_command("replay", "Run one replicate of a study alone, and print its trace.")
    replay.add_argument("directory", metavar="DIR", help="the directory of a built study")
    replay.add_argument("--replicate", type=int, default=0, help="the replicate's index, from 0")
    for column in ("model", "data", "n", "s", "phi", "algorithm"):
        replay.add_argument(f"--{column}", help="as in runs.parquet; needed where cells differ")
    summary = "the value on one of the study's own axes, as in truth.sd_group=0.5"
    replay.add_argument("--at", action="append", default=[], metavar="AXIS=VALUE", help=summary)

    for subparser in (verify, replay):
        summary = "run the Python files and commands that results name; only if you trust them"
        subparser.add_argument("--run-code", action="store_true", help=summary)

    clean = add_command("clean", "List the job files that no current study uses.")
    clean.add_argument("--configfile", action="append", default=[], help="as given to the workflow")
    clean.add_argument("--results", metavar="DIR", help="overrides the config's results directory")
    clean.add_argument("--delete", action="store_true", help="remove the files that are listed")
    return parser


def run_command(argv: list[str]) -> int:
    """Run the command line `argv`, and return the exit code.

    The code is 0 for success, 1 for an unreliable result, 2 for invalid input and 130 on interrupt.
    """
    if argv[:1] == ["run"]:
        arguments = {"command": "run", "arguments": argv[1:]}
    else:
        arguments = vars(_build_parser().parse_args(argv))
    name = str(arguments.pop("command"))
    from latentmc.settings.errors import InputError

    try:
        return importlib.import_module(f"{__name__}.{COMMAND_MODULES.get(name, name)}").main(
            **arguments
        )
    except (InputError, OSError) as error:
        print(f"latentmc: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the matrices are small
    gc.set_threshold(200_000)  # the default spends a quarter of start-up in garbage collection
    exit_code = run_command(sys.argv[1:])
    gc.freeze()
    sys.exit(exit_code)
