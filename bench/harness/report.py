"""Results as a Markdown table and as a chart."""

import statistics

HEADING = """\
| Job | Tool | Runs | Seconds | Peak MiB | Read MiB | ooc's speed | Target |
|---|---|--:|--:|--:|--:|--:|--:|"""
_CHARTED = ("square", "gram", "moments")


def median(runs, figure="seconds"):
    return statistics.median(run[figure] for run in runs)


def _speed(results, tool, figure="seconds"):
    return median(results[tool], figure) / median(results["ooc"], figure)


def _target(job, tool, all_results):
    target = job.targets.get(tool)
    if not target or not job.baseline:
        return target
    baseline = all_results.get(job.baseline, {})
    return target * _speed(baseline, tool) if baseline.get(tool) else None


def _verdict(speed, target):
    return f"{target:.2g} {'met' if speed >= target else 'missed'}" if target else ""


def _row(*cells):
    return "| " + " | ".join(map(str, cells)) + " |"


def rows(job, all_results):
    """`all_results` has, for each job, the runs of each tool; none if it cannot run the job."""
    results = all_results[job.name]
    for tool, runs in results.items():
        cells = [job.title if tool == "ooc" else "", tool, len(runs)]
        if not runs:
            yield _row(*cells, "failed", "", "", "", "")
            continue
        stopped = any(run.get("stopped") for run in runs)
        more = "> " * stopped
        speed = _speed(results, tool)
        cells += [f"{more}{median(runs):.3g}"]
        cells += ["" if stopped else f"{median(runs, figure) / 2**20:.0f}" for figure in ("peak", "read")]
        cells += [f"{more}{speed:.2f}" * (tool != "ooc"), _verdict(speed, _target(job, tool, all_results))]
        yield _row(*cells)
        if job.repeats and not stopped:
            speed = _speed(results, tool, "repeat_seconds")
            cells = ["", f"{tool}, repeated", len(runs), f"{median(runs, 'repeat_seconds'):.3g}", "", ""]
            yield _row(
                *cells, f"{speed:.2f}" * (tool != "ooc"), _verdict(speed, job.repeat_targets.get(tool))
            )
    if job.passes and results.get("ooc"):
        read, most = median(results["ooc"], "repeat_read"), job.passes.most
        passes = round(read / job.passes.input_bytes, 2)
        verdict = f"{most:g} {'met' if passes <= most else 'missed'}"
        yield _row(
            "", f"ooc, {passes:.2f} passes", len(results["ooc"]), "", "", f"{read / 2**20:.0f}", "", verdict
        )


def summary(group, jobs, all_results):
    """The rows for those of a group's jobs that ooc and the peer both finished."""
    timed = {job.name: all_results.get(job.name, {}) for job in jobs if job.group == group}
    timed = {
        name: results
        for name, results in timed.items()
        if results.get(group.peer) and not any(run.get("stopped") for run in results[group.peer])
    }
    if not timed:
        return
    first = [_speed(results, group.peer) for results in timed.values()]
    repeated = {name: _speed(results, group.peer, "repeat_seconds") for name, results in timed.items()}
    worst = min(repeated, key=repeated.get)
    for title, speed, target in (
        (f"geometric mean of {len(timed)} first runs", statistics.geometric_mean(first), group.first),
        ("of the repeated runs", statistics.geometric_mean(repeated.values()), group.repeated),
        (f"the worst repeated run, {worst}", repeated[worst], group.least_repeated),
    ):
        yield _row(f"{group.name}: {title}", group.peer, *[""] * 4, f"{speed:.2f}", _verdict(speed, target))


def chart(jobs, results, path):
    from matplotlib.figure import Figure

    shown = [job for job in jobs if job.name in _CHARTED and job.name in results]
    if not shown:
        return
    figure = Figure(figsize=(4.2 * len(shown), 2.8), layout="constrained")
    for axes, job in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        timed = {tool: runs for tool, runs in results[job.name].items() if runs}
        colours = ["#1f77b4" if tool == "ooc" else "#b0b0b0" for tool in timed]
        bars = axes.barh(list(timed), list(map(median, timed.values())), color=colours)
        axes.bar_label(
            bars,
            [
                f" {'> ' * any(r.get('stopped', False) for r in runs)}{median(runs):.3g}"
                for runs in timed.values()
            ],
        )
        axes.invert_yaxis()
        axes.margins(x=0.2)
        axes.set_title(job.title, fontsize=9)
        axes.set_xlabel("seconds")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
