"""Reads medians by report, rank and section as JSON, and prints the scores that NVRx gives them over gloo.

Each section is also a kernel, called once for each letter of its name.
"""

import json
import multiprocessing
import sys

import torch.distributed as dist
from nvidia_resiliency_ext.straggler.reporting import ReportGenerator
from nvidia_resiliency_ext.straggler.statistics import Statistic


def run_rank(rank: int, reports: list[list[dict[str, float]]], store: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=len(reports[0]))
    generator = ReportGenerator(["relative_perf_scores", "individual_perf_scores"], node_name=f"node-{rank}")
    for medians in reports:
        summaries = {section: {Statistic.MED: seconds} for section, seconds in medians[rank].items()}
        kernels = {
            name: {Statistic.MED: seconds, Statistic.AVG: seconds, Statistic.NUM: len(name)}
            for name, seconds in medians[rank].items()
        }
        if report := generator.generate_report(summaries, kernels):
            low = report.identify_stragglers(section_rel_threshold=0.7, section_indiv_threshold=0.7)
            sections = [*low["straggler_sections_relative"].items(), *low["straggler_sections_individual"].items()]
            scores = {
                "relative": report.section_relative_perf_scores,
                "individual": report.section_individual_perf_scores,
                "gpu": [report.gpu_relative_perf_scores, report.gpu_individual_perf_scores],
                "low": [(each.rank, section) for section, stragglers in sections for each in stragglers],
            }
            print(json.dumps(scores), flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    reports = json.load(sys.stdin)
    fork = multiprocessing.get_context("fork")
    for rank in range(1, len(reports[0])):
        fork.Process(target=run_rank, args=(rank, reports, sys.argv[1]), daemon=True).start()
    run_rank(0, reports, sys.argv[1])
