rule say:
    output: "said.txt"
    params: word=config["word"], suffix="."
    shell: "echo {params.word}{params.suffix} > {output}"
