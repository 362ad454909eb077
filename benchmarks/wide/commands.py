"""Every `interlock` command, start-up included."""

import json
import secrets
import subprocess
from datetime import date, timedelta

from django.core.management import get_commands, load_command_class

from benchmarks.wide.examples import failed_delivery
from benchmarks.wide.stopwatch import CONFIG, assert_all_timed, having
from portal.cli import COMMANDS
from portal.stack.ports import free_port
from tests.support.servers import INTERLOCK

# Seeded data spans 30 days, so these make a hundredth of it due.
RETENTION = dict.fromkeys(["run_days", "effect_days", "history_days", "request_key_days"], 29.7)


def time_commands(site):
    cluster, password = site.cluster, secrets.token_hex(8)

    def time(line, printed, given=dict, typed=None, **ids):
        def act(**more):
            words = [word.format(**ids, **more) for word in line.split()]
            # With no terminal, a password is read from the input.
            done = subprocess.run(
                [*INTERLOCK, *words],
                env=cluster.env | {"DJANGO_SUPERUSER_PASSWORD": password},
                input=typed,
                capture_output=True,
                text=True,
                start_new_session=True,
            )
            assert done.returncode == 0, f"{line}: {done.stdout[-2000:]} {done.stderr}"
            return done.stdout

        return site.time(
            f"interlock {line}", act, having(printed), given=given, repeats=1, limit=None
        )

    time("check", "no issues")
    time("migrate", "No migrations to apply")
    time("health", "")
    time("createsuperuser --noinput --username root --email root@example.com", "created")
    time("changepassword root", "changed successfully", typed=f"{password}\n" * 2)
    time("axes_reset_username root", "No attempts")
    prefix = time("keys create other", "ilk_")[:12]
    time("keys list", prefix)
    time("keys revoke {prefix}", "", prefix=prefix)
    time("graphs list", "booking\tactive")
    time("graphs pause chain5", "chain5\tpaused")
    time("graphs resume chain5", "chain5\tactive")
    time("retry {run_id}", "-", lambda: failed_delivery(site))
    time("state check", "0 threads would be refused")
    time("state accept-erased booking --effect charge", "accepted 0")
    _time_migration(site, time)
    time(
        "audit --config {agents}", "Problems: 0", agents=CONFIG.parents[2] / "agents" / CONFIG.name
    )
    time("auditlog verify", "is intact")
    time("auditlog export --until {day_2}", "action.approved", day_2=date.today() - timedelta(28))
    files = {"folder": cluster.folder / "export", "long": site.real["long"]}
    time("export {folder} --client default --thread {long}", "1 thread exported", **files)
    time("import {folder} --client other", "1 thread imported", **files)
    time("restore hold", "is a restored copy")
    time("restore status", "is a restored copy")
    time("restore confirm", "Confirmed")
    time("reencrypt", "Rewrote 0 values")
    time("expire --config {a_hundredth_due}", "  runs", a_hundredth_due=_with_retention(cluster))
    for name, start in {"web": cluster.start_web, "worker": cluster.start_worker}.items():
        cluster.kill(
            site.time(f"interlock {name}  until ready", start, bool, repeats=1, limit=None)
        )
    _time_up(site)
    lines = [name.split()[1:] for name in site.timings if name.startswith("interlock ")]
    assert_all_timed(_commands(), (" ".join(words[:n]) for words in lines for n in (1, 2)))


def _commands():
    """Each command, and each of its subcommands."""
    for name in COMMANDS:
        yield name
        parser = load_command_class(get_commands()[name], name).create_parser("interlock", name)
        for argument in parser._get_positional_actions():
            yield from (f"{name} {verb}" for verb in argument.choices or ())


def _time_migration(site, time):
    """Of `nested`, which has a hundredth of the threads."""
    config = site.cluster.folder / "next_version.json"
    graphs = {"nested": f"{CONFIG.with_name('next_version.py')}:graph"}
    config.write_text(json.dumps({"graphs": graphs}))
    threads = site.value("SELECT count(*) FROM consistency_thread WHERE graph_id = 'nested'")
    time("state rehearse --config {v2}", f"nested: {threads:,} fine, 0 fail", v2=config)
    worker = site.cluster.start_worker("--config", config)
    time("state migrate --config {v2}", f"finished. {threads:,} migrated", v2=config)
    worker.terminate()
    worker.wait()
    time("state undo --config {v2}", f"nested: {threads:,} restored", v2=config)


def _with_retention(cluster):
    """A file of its own, or the worker would have done the work."""
    graphs = {"long": f"{CONFIG.parents[1] / 'long_graph.py'}:long"}
    path = cluster.folder / "retention.json"
    path.write_text(json.dumps({"graphs": graphs, "interlock": {"retention": RETENTION}}))
    return path


def _time_up(site):
    """On the cluster's own Postgres and Redis."""
    options = ["--port", str(free_port()), "--data-dir", site.cluster.folder / "up"]
    command = [*INTERLOCK, "up", *options, "--config", CONFIG]
    with subprocess.Popen(command, env=site.cluster.env, stdout=subprocess.PIPE, text=True) as up:

        def announces():
            return any("/admin/" in line for line in up.stdout)

        try:
            site.time("interlock up  until ready", announces, True, repeats=1, limit=None)
        finally:
            up.terminate()
            up.communicate()
