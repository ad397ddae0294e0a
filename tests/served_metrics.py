"""Reads a server's /metrics with Prometheus's own parser."""

from prometheus_client.parser import text_string_to_metric_families


def samples_of(client):
    families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    return [sample for family in families for sample in family.samples]


def total(samples, name, **labels):
    found = [one for one in samples if one.name == f"logitsurgery_{name}" and labels.items() <= one.labels.items()]
    assert found, f"There is no series {name} with {labels}."
    return sum(one.value for one in found)


def check_rescue_series(client, screened_request, dense_request, ranks=1):
    """Each request must take at least three steps. The server audits every one."""
    before = samples_of(client)
    screened_request()
    dense_request()
    after = samples_of(client)
    for rank in map(str, range(ranks)):

        def added(name, rank=rank, **labels):
            return total(after, name, rank=rank, **labels) - total(before, name, rank=rank, **labels)

        assert added("steps_total", path="screen") == added("audit_checks_total") >= 3
        assert added("steps_total", path="dense", reason="request") >= 3
        assert added("rows_rescored_total") >= added("steps_total", path="screen")
        assert total(after, "info", rank=rank, kind="rescue") == 1 and total(after, "screen_bytes", rank=rank) > 1000
    assert total(after, "audit_mismatches_total") == total(after, "rebuilds_total") == 0
