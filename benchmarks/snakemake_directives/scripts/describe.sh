echo "${snakemake_params[word]} ${snakemake[threads]}" > "${snakemake_output[0]}"
