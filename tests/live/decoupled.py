"""python decoupled.py OUT: the Trainer and the callback on one rank, with DeepSpeed's decoupled checkpoint writer.

That writer is a spawned process, which a rank that ranks.py has forked cannot start.
"""

import os
import socket
import sys

if __name__ == "__main__":
    import jobs

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]))
    os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK", "CROSS_RANK"), "0")
    os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE", "CROSS_SIZE"), "1")
    jobs.run("loops.decoupled", {"out": sys.argv[1], "result": f"{sys.argv[1]}/findings.pt"})
