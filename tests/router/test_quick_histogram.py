from prometheus_client import CollectorRegistry, Histogram

from router.metrics.series import QuickHistogram


def test_it_reports_what_the_librarys_histogram_does():
    edges = (0.0025, 1, 300)
    theirs = Histogram("itl", "Latencies.", ["cluster"], registry=CollectorRegistry(), buckets=edges)
    ours = QuickHistogram("itl", "Latencies.", edges, {"cluster": "a"})
    for value in (0, 0.0025, 0.003, 1, 1, 301):
        ours.observe(value)
        theirs.labels("a").observe(value)
    expected = [sample for sample in next(iter(theirs.collect())).samples if sample.name != "itl_created"]
    assert next(ours.collect()).samples == expected
