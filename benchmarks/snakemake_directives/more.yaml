layers: [more.yaml]
