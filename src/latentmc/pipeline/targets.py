"""The dependencies of each workflow output: its jobs, input tables, settings and source."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from latentmc.pipeline import custom, output_files
from latentmc.pipeline.config import WorkflowConfig
from latentmc.pipeline.output_specs import collect_output_specs, get_claim_specs
from latentmc.pipeline.registry import FIGURE_SUFFIXES, FIGURE_WRITER, OutputSpec
from latentmc.pipeline.storage.source_hash import compute_source_hash, hash_file_if_exists
from latentmc.pipeline.studies.plan import Job, StudyPlan, UpstreamFit, plan_study
from latentmc.pipeline.studies.scenario import compute_json_hash, to_canonical_json
from latentmc.settings.errors import InputError, prefix_input_errors
from latentmc.settings.options import to_builtin
from latentmc.settings.plugins import extract_plugin_file_path, list_file_and_local_imports
lazy from latentmc.data.table import DataTable  # most studies are planned without pandas

ROOT_TARGET = "all"  # the target name for the top-level outputs of the results directory


class WorkflowTargets:
    """The inputs, parameters and stamp files of the rules, with paths as the rules write them.

    Snakemake resolves its targets only after parsing the workflow. A study is therefore planned on
    first use, which is still before any job starts. No method writes a file.
    """

    def __init__(self, config: WorkflowConfig, captions: Mapping[str, str]) -> None:
        self.config, self.captions = config, captions
        self.results_directory = Path(config.results).expanduser()
        # The location on disk. The workflow overrides it, since a module's `prefix` changes it.
        self.resolved_results_directory = self.results_directory
        self.get_stamp_path = cache(self._build_stamp_path)
        self.get_study_plan = cache(self._build_study_plan)
        self.get_output_specs = cache(lambda study: collect_output_specs(config.studies[study]))
        self._get_upstream_fit = cache(self._build_upstream_fit_placeholder)

    def validate_targets(self, names: Iterable[str]) -> None:
        """Raise `InputError` if a study in `names` cannot be planned, or a fit lacks a file."""
        for name in names:
            if name in self.config.studies:
                self.get_study_plan(name)
            else:
                for key, file in self.config.fits[name].input_files.items():
                    if not file.is_file():
                        raise InputError(f"fits.{name}.{key}: there is no file {file}")

    def _build_study_plan(self, name: str) -> StudyPlan:
        study = self.config.studies[name]
        fits = {fit: self._get_upstream_fit(fit) for fit in study.upstream_fit_names}
        return plan_study(
            study, self.config.seed, f"studies.{name}", self.resolved_results_directory / name, fits
        )

    def _build_upstream_fit_placeholder(self, name: str) -> UpstreamFit:
        """Describe fit `name` with its start as estimates, to validate a study before the fit."""
        self.validate_targets([name])
        entry = self.config.fits[name]
        with prefix_input_errors(f"fits.{name}.data: {entry.data}"):
            problem = entry.settings.model.read(
                DataTable.from_source(entry.data, entry.settings.model.columns)
            )
            start = dict(zip(problem.names, problem.natural(problem.start()).tolist(), strict=True))
        return UpstreamFit(self._compute_stamp_hash(name, "fit"), start)

    def get_jobs_by_name(self, study: str) -> dict[str, Job]:
        return {job.name: job for job in self.get_study_plan(study).jobs}

    def list_upstream_fit_paths(self, study: str, job_name: str) -> list[str]:
        """Return the fit.parquet that the job takes its truth from, as a list of 0 or 1 paths."""
        fit = self.get_study_plan(study).get_job(job_name).cell_group.design.truth_from
        return [str(self.results_directory / fit.name / "fit.parquet")] if fit else []

    def list_job_output_paths(self, study: str) -> list[str]:
        return [
            str(job.get_output_path(self.results_directory / study))
            for job in self.get_study_plan(study).jobs
        ]

    def make_job_callback(self, get_value: Callable[[Job, int], Any]) -> Callable[..., Any]:
        """Wrap `get_value(job, attempt)` as a Snakemake function of `wildcards` and `attempt`."""

        def evaluate_for_job(wildcards: Any, attempt: int = 1) -> Any:
            return get_value(self.get_study_plan(wildcards.study).get_job(wildcards.job), attempt)

        # Snakemake inspects the signature several times per job, so it is precomputed.
        evaluate_for_job.__signature__ = inspect.signature(evaluate_for_job)  # type: ignore[attr-defined]
        return evaluate_for_job

    def serialise_study_run_settings(self, name: str) -> str:
        """Return the settings that determine the rows of study `name`, as JSON.

        The keys are not sorted, since that would reorder the axes.
        """
        study = self.config.studies[name]
        fits = {fit: self._get_upstream_fit(fit).input_hash for fit in study.upstream_fit_names}
        row_settings = study.copy_without_output_settings().to_canonical_dict()
        return json.dumps({"seed": self.config.seed, "study": row_settings, "fits": fits})

    def serialise_fit_settings(self, fit: str) -> str:
        return to_canonical_json(self.config.fits[fit].settings.to_canonical_dict())

    def serialise_report_titles_and_captions(self) -> str:
        """Return the report's section titles and captions, as JSON."""
        entries = self.config.studies | self.config.fits
        titles = [(name, entries[name].title) for name in self.config.build]
        studies = (name for name in self.config.build if name in self.config.studies)
        captions = {
            f"{name}/{stem}": self.get_caption(name, stem)
            for name in studies
            for stem, spec in self.get_output_specs(name).items()
            if extract_plugin_file_path(spec.function_path)
        }
        return to_canonical_json({"titles": titles, "captions": {**self.captions, **captions}})

    def list_table_and_figure_stems(self, name: str) -> list[str]:
        """Return the tables and figures of study or fit `name`, each after its input tables."""
        return list(
            output_files.FIT_FIGURE_FILES
            if name in self.config.fits
            else self.get_output_specs(name)
        )

    def _get_output_spec(self, study: str, stem: str) -> OutputSpec:
        if stem not in self.get_output_specs(study):
            raise InputError(f"the study {study} does not list {stem}; add it to its config")
        return self.get_output_specs(study)[stem]

    def get_caption(self, study: str, stem: str) -> str:
        function = self._get_output_spec(study, stem).function_path
        return (
            custom.extract_docstring_caption(function)
            if extract_plugin_file_path(function)
            else self.captions[stem]
        )

    def list_input_table_paths(self, study: str, stem: str) -> list[str]:
        """Return the paths of the tables that the output `stem` of `study` reads."""
        tables = self._get_output_spec(study, stem).input_tables
        return [str(self.results_directory / study / f"{table}.parquet") for table in tables]

    def serialise_output_settings(self, study: str, stem: str) -> str:
        """Return the keyword arguments of `build_output` for the output `stem`, as JSON."""
        if stem == "claims":
            return to_canonical_json(
                {"claims": to_builtin(self.config.studies[study].claims, include_labels=True)}
            )
        function = self._get_output_spec(study, stem).function_path
        return to_canonical_json(
            {"function": function} if extract_plugin_file_path(function) else {}
        )

    def list_claims_table_paths(self) -> list[str]:
        studies = [
            name for name in self.config.build if "claims" in self.list_table_and_figure_stems(name)
        ]
        return [str(self.results_directory / name / "claims.parquet") for name in studies]

    def list_final_output_paths(self, name: str) -> list[Path]:
        """Return the outputs, except job files, of a study, a fit or `ROOT_TARGET`."""
        if name == ROOT_TARGET:
            claims = output_files.list_output_paths(
                self.results_directory, ["claims"] if self.list_claims_table_paths() else []
            )
            return [*claims, self.results_directory / "report.html"]
        directory = self.results_directory / name
        if name in self.config.fits:
            return output_files.list_output_paths(
                directory, output_files.FIT_RESULT_FILES | output_files.FIT_FIGURE_FILES
            )
        return output_files.list_output_paths(directory, output_files.STUDY_RESULT_FILES) + [
            directory / f"{stem}{suffix}"
            for stem, spec in self.get_output_specs(name).items()
            for suffix in spec.suffixes
        ]

    def list_report_input_paths(self) -> list[str]:
        """Return the paths of the tables and images that the report includes."""
        return [
            str(file)
            for name in [ROOT_TARGET, *self.config.build]
            for file in self.list_final_output_paths(name)
            if file.suffix == ".png"
            or (
                file.suffix == ".parquet"
                and ".md" in output_files.SUFFIXES_BY_STEM.get(file.stem, [".md"])
            )
        ]

    def list_cleanup_stamp_paths(self, names: Iterable[str]) -> list[str]:
        """Return for each study in `names` the stamp that its unlisted outputs were removed."""
        digests = {
            name: compute_json_hash(self.list_table_and_figure_stems(name))[:16]
            for name in names
            if name in self.config.studies
        }
        return [str(self.results_directory / ".listed" / name / digests[name]) for name in digests]

    def list_target_paths(self, name: str) -> list[str]:
        """Return every file to build for study or fit `name`.

        Jobs and stamps are included, because Snakemake ignores a missing intermediate file if the
        final outputs are up to date.
        """
        if name in self.config.fits:
            inputs = [self.get_stamp_path(name, "fit"), self.get_stamp_path(name, "fit_figures")]
        else:
            stamps = [
                self.get_stamp_path(name, step)
                for step in ["runs", *self.list_table_and_figure_stems(name)]
            ]
            stamps += [
                self.get_stamp_path(fit, "fit")
                for fit in self.config.studies[name].upstream_fit_names
            ]
            inputs = [
                *self.list_job_output_paths(name),
                *stamps,
                *self.list_cleanup_stamp_paths([name]),
            ]
        return [*inputs, *map(str, self.list_final_output_paths(name))]

    def list_all_target_paths(self) -> list[str]:
        """Return every file to build for the targets under `build`, and the top-level outputs."""
        stems = dict.fromkeys(file.stem for file in self.list_final_output_paths(ROOT_TARGET))
        stamps = [self.get_stamp_path(ROOT_TARGET, stem) for stem in stems]
        target_paths = (file for name in self.config.build for file in self.list_target_paths(name))
        return [*target_paths, *stamps, *map(str, self.list_final_output_paths(ROOT_TARGET))]

    def _build_stamp_path(self, name: str, step: str) -> str:
        """Return the stamp file of `step` of target `name`, named by a settings and source hash.

        Outputs have fixed names, so a new stamp is what triggers a re-run.
        """
        return str(
            self.results_directory / ".stamps" / name / step / self._compute_stamp_hash(name, step)
        )

    def _compute_stamp_hash(self, name: str, step: str) -> str:
        modules, settings = self._get_step_modules_and_settings(name, step)
        source = compute_source_hash(f"latentmc.pipeline.{module}" for module in modules)
        return compute_json_hash([source, settings])[:16]

    def _get_step_modules_and_settings(self, name: str, step: str) -> tuple[list[str], Any]:
        """Return the modules that run `step` of target `name`, and the settings to hash."""
        if name == ROOT_TARGET and step == "claims":
            return ["tables.claims"], self.list_claims_table_paths()
        if name == ROOT_TARGET:
            return ["report"], [
                self.serialise_report_titles_and_captions(),
                self.list_report_input_paths(),
            ]
        if step == "runs":
            return ["studies.aggregate"], [
                self.serialise_study_run_settings(name),
                list(self.get_jobs_by_name(name)),
            ]
        if step == "fit":
            entry = self.config.fits[name]
            file_hashes = [
                *map(hash_file_if_exists, entry.input_files.values()),
                compute_source_hash([], entry.settings),
            ]
            file_hashes += map(hash_file_if_exists, entry.settings.collect_user_source_files())
            return ["fit_job"], [entry.data, self.serialise_fit_settings(name), file_hashes]
        if step == "fit_figures":
            return ["figures.fit"], None
        if step == output_files.RUNS_CSV:
            return ["storage.render"], None
        output_spec = self._get_output_spec(name, step)
        settings = self.serialise_output_settings(name, step)
        modules = ["build"]
        if output_spec.suffixes == FIGURE_SUFFIXES:
            modules.append(FIGURE_WRITER.partition(":")[0])
        if file := extract_plugin_file_path(output_spec.function_path):
            return modules, [settings, *map(hash_file_if_exists, list_file_and_local_imports(file))]
        specs = get_claim_specs(self.config.studies[name]) if step == "claims" else [output_spec]
        paths = [spec.function_path for spec in specs]
        return [*modules, *(path.partition(":")[0] for path in paths)], [paths, settings]
