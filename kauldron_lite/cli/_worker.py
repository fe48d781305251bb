"""The process that `launch` starts to train many points: `_worker PIPE [--compat] [--quiet]`."""

import multiprocessing.connection
import os
import sys

from kauldron_lite import compat
from kauldron_lite.cli._config_flags import prepare_to_train, resolve_trainer
from kauldron_lite.cli._main import exit_status


def _serve() -> None:
    if "--compat" in sys.argv:
        compat.install()
    prepare_to_train()
    from kauldron_lite import launch

    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    with multiprocessing.connection.Connection(descriptor) as pipe:
        launch.serve(pipe, resolve_trainer, quiet="--quiet" in sys.argv)


if __name__ == "__main__":
    sys.exit(exit_status(_serve))
