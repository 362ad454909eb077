"""What these tests read: metrics, logs, and a run that holds its thread until released."""

import json

from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import wait_for


def scrape(cluster):
    """Values by name without its prefix, followed by the labels' values."""
    text = cluster.http.get("/metrics").raise_for_status().text
    return {
        " ".join([sample.name.removeprefix("interlock_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def log_lines(cluster, **fields):
    lines = [json.loads(line) for line in cluster.log.read_text().split("\n")[:-1]]
    return [line for line in lines if fields.items() <= line.items()]


class HeldRun:
    def __init__(self, cluster, graph, folder):
        self.cluster, self.folder, self.thread = cluster, folder, cluster.new_thread()
        given = {"folder": str(folder)}
        self.id = cluster.sdk.runs.create(self.thread, graph, input=given)["run_id"]
        wait_for(self.callers, what="the node starts")
        (self.pid,) = self.callers()
        (row,) = cluster.sql("SELECT * FROM consistency_thread WHERE thread_id = %s", self.thread)
        self.key, self.take_over_path = row.id, f"/admin/locks/{row.id}/{row.fence}/"

    def callers(self):
        calls = self.folder / "calls"
        return [int(pid) for pid in calls.read_text().split()] if calls.exists() else []

    def release(self):
        (self.folder / "release").touch()

    def ending(self):
        self.cluster.http.get(f"/threads/{self.thread}/runs/{self.id}/join")
        return self.cluster.sdk.runs.get(self.thread, self.id)["status"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release()
        self.ending()
