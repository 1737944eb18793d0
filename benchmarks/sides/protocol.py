"""How benchmarks/peers.py talks to a tool in its own environment.

train TABLE FOLDER [ARGUMENT...]   leaves a deployable model in FOLDER. The table has path, split and label, and no
                                   test rows.
serve FOLDER                       answers each line of JSON paths with a line of JSON labels.
"""

import json
import os
import sys
from pathlib import Path


def main(train, load):
    if sys.argv[1] == "train":
        return train(Path(sys.argv[2]), Path(sys.argv[3]), *sys.argv[4:])
    # Libraries print progress bars, which must not get between the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    predict = load(Path(sys.argv[2]))
    for line in sys.stdin:
        print(json.dumps(predict(json.loads(line))), file=answers, flush=True)
    return None
