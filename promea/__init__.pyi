from . import ops as ops
from .api import audit_labels as audit_labels
from .api import evaluate as evaluate
from .api import load as load
from .api import prepare_styles as prepare_styles
from .api import train as train
from .data.loading.image_decoding import read_image as read_image
from .errors import PromeaError as PromeaError
from .evaluation.results import Evaluation as Evaluation
from .experiments import report as report
from .experiments import sweep as sweep
from .export.exporter import export_model as export_model
from .methods.base import Batch as Batch
from .methods.base import Group as Group
from .methods.base import Method as Method
from .methods.base import Task as Task
from .methods.base import Update as Update
from .prompts.style_set import StyleSet as StyleSet
from .serving.model import Model as Model
from .serving.prediction import Prediction as Prediction
from .transforms import Aligned as Aligned
from .transforms import Restyle as Restyle

__version__: str
