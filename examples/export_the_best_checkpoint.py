"""Find the checkpoint of a run that has the lowest loss on a text, and export it for Hugging Face.

python export_the_best_checkpoint.py RUN_FOLDER TEXT_FILE OUT
"""

import sys

import gptmap

run_folder, text_file, out = sys.argv[1:]

# The folder may be a Trainer's, or that of a script on IPUs.
series = gptmap.run(run_folder, text=text_file, progress=True)
print(series)

if series.best_step is None:
    sys.exit("No checkpoint has a loss.")

export = gptmap.to_hf(run_folder, out, step=series.best_step)
print(f"Exported step {series.best_step} to {export.path}")
