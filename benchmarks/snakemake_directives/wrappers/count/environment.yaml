channels: [conda-forge]
dependencies: [jq]
