"""What `kauldron-lite compare` does. Nothing here imports JAX."""

from kauldron_lite.comparison._columns import printable as printable
from kauldron_lite.comparison._comparison import Comparison as Comparison
from kauldron_lite.comparison._page import to_html as to_html
from kauldron_lite.comparison._reading import read_metrics as read_metrics
from kauldron_lite.comparison._reports import print_tables as print_tables
from kauldron_lite.comparison._reports import to_csv as to_csv
from kauldron_lite.comparison._run import RunRecord as RunRecord
