from .api.approx import ApproxResult as ApproxResult
from .api.approx import approx as approx
from .api.check import CheckResult as CheckResult
from .api.check import check as check
from .api.exact import ExactResult as ExactResult
from .api.exact import exact as exact
from .api.factor import FactorResult as FactorResult
from .api.factor import factor as factor
from .api.info import InfoResult as InfoResult
from .api.info import info as info
from .api.load import LoadOptions as LoadOptions
from .api.load import load as load
from .api.operators import gauss_newton_operator as gauss_newton_operator
from .api.operators import hessian_operator as hessian_operator
from .api.pack import PackResult as PackResult
from .api.pack import pack as pack
from .api.posterior import PosteriorResult as PosteriorResult
from .api.posterior import posterior as posterior
from .api.problem import Problem as Problem
from .api.problem import Setting as Setting
from .api.spectrum import SpectrumResult as SpectrumResult
from .api.spectrum import spectrum as spectrum
from .errors import InputError as InputError
from .errors import LimitError as LimitError
from .errors import UnsupportedError as UnsupportedError

__version__: str
