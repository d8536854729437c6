workdir: results
text: plain
layers: [config.yaml]
