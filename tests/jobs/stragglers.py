"""Steering `scripts/uneven.py`, and waiting for what rtj makes of its timings."""

DEFAULTS = dict.fromkeys(("action", "relativeThreshold", "individualThreshold"))


def set_factors(job, expression):
    (job.folder / "draft").write_text(expression)
    (job.folder / "draft").rename(job.folder / "factors")


def wait_for_reports(job, count):
    def reports():
        return {(entry["attempt"], entry["report"]) for entry in job.log("step", rank=0) if entry["report"]}

    before = len(reports())
    job.wait_for(lambda: len(reports()) >= before + count, f"{count} more reports", 120)


def wait_for_suspects(job, *expected):
    def named(status):
        return [(each["rank"], each["section"]) for each in status["stragglers"]["suspects"]] == list(expected)

    return job.wait_for_status(named, f"the suspects to be {expected}")


def wait_for_review(job):
    before = job.status["attempt"]
    job.patch(stragglers=DEFAULTS)
    status = job.wait_for_status(
        lambda status: status["attempt"] > before and "stepSecondsAfter" in status["incidents"][-1], "a move's result"
    )
    assert status["attempt"] == before + 1
    return status["incidents"][-1]


def start_healthy(job):
    """Start a job, and let rtj learn its usual speed, against which a later slowdown is proven."""
    wait_for_reports(start(job), 8)
    return job


def start(job, factors="1"):
    """Start a job whose stragglers are only reported, until `wait_for_review` lets rtj act."""
    set_factors(job, factors)
    return job.apply(("python", "uneven.py"), stragglers={"reportInterval": "1s", "action": "Report"}).wait_for_steps()
