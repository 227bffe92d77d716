from router.streams.stats import Usage as Usage
