"""One run: its snapshot, schedule, executor, data source and saver. It knows no `Trainer`."""

from kauldron_lite._run_files import DESCRIPTION_MARK as DESCRIPTION_MARK
from kauldron_lite._run_files import describe_rewind as describe_rewind
from kauldron_lite._run_files import runs_here as runs_here
from kauldron_lite.loop._console import printing_messages as printing_messages
from kauldron_lite.loop._console import report_evaluation as report_evaluation
from kauldron_lite.loop._console import warn_of_old_classes as warn_of_old_classes
from kauldron_lite.loop._job import Job as Job
from kauldron_lite.loop._job import last_step_of as last_step_of
from kauldron_lite.loop._job import require_enough_data as require_enough_data
from kauldron_lite.loop._launch import Launcher as Launcher
from kauldron_lite.loop._record import Record as Record
from kauldron_lite.loop._replay import replay as replay
from kauldron_lite.loop._rewind import rewind_by_hand as rewind_by_hand
from kauldron_lite.loop._snapshot import Progress as Progress
from kauldron_lite.loop._source import usual_batches as usual_batches
from kauldron_lite.loop._watchdog import Patience as Patience
from kauldron_lite.loop._workdir import Workdir as Workdir
