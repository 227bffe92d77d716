from router.streams.stats import Timeline as Timeline
