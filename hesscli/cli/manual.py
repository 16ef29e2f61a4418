"""The commands, with the help that is not an option's. `hesscli --help` imports nothing else of them.

The command NAME runs the function `hesscli.api.NAME.NAME`, and shows its result by `hesscli.report.NAME`.
"""

from inspect import cleandoc
from typing import NamedTuple

import click


class Page(NamedTuple):
    argument: str  # as the usage shows it: `...` stands for several, and brackets for perhaps none
    question: str  # that it answers
    common: str  # the keywords of the options that most runs need, which its help lists first
    description: str
    examples: str  # one a line


class WithExamples(click.Command):
    """Its epilog holds example commands, one a line, which must not be rewrapped."""

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            formatter.write_text(f"\b\n{cleandoc(self.epilog or '')}")


COMMANDS = {
    "info": Page(
        "MODEL",
        "Were my model and data read rightly?",
        "data target loss standardize scale",
        """Show what was read from MODEL: its layers, weight order and loss.

        With data it also gives the loss value and the accuracy, which show at once whether the rows were
        prepared as they were for training. No Hessian is computed.""",
        """hesscli info model.h5
        hesscli info model.keras --data iris.csv --target species --standardize
        hesscli info model.h5 --weight-order""",
    ),
    "exact": Page(
        "MODEL",
        "Is this a minimum, and how sharp? The exact Hessian.",
        "data target loss layers save html",
        """Compute the exact Hessian of MODEL's loss.

        The report says whether the weights are at a minimum, how sharp it is, and which layer is
        ill-conditioned. A model too large for the matrix gets the same report from Hessian-vector
        products.""",
        """hesscli exact model.h5
        hesscli exact model.keras --data iris.csv --target species --html H.html
        hesscli exact model.h5 --layers 'dense_*' --save H.npy""",
    ),
    "check": Page(
        "[MODEL]...",
        "Is the Hessian right, and within limits? A gate for CI.",
        "data target loss against max_eigenvalue junit",
        """Verify the exact Hessian of each MODEL by finite differences, or your own Hessian against it.

        A folder stands for the models in it. With no MODEL it checks ./model.h5, or else
        ./sample_models/. It exits 1 if a block is wrong, if most could not be verified, or if a limit is
        broken, and 2 if a model cannot be used.""",
        """hesscli check model.h5 --eps 1e-4
        hesscli check model.h5 --against mine.npy --against-order torch
        hesscli check models/*.h5 --max-eigenvalue 50 --junit hessian.xml""",
    ),
    "spectrum": Page(
        "MODEL...",
        "How sharp is the loss, and where? Eigenvalues at any size.",
        "data target loss top density rows html",
        """Find the extreme eigenvalues and the trace of MODEL's Hessian, at any size.

        A table shows which layer is sharpest. Several models, such as the checkpoints of one training
        run, give a row each, and the last is reported in full. The report then ends with
        which is the flattest.""",
        """hesscli spectrum model.h5
        hesscli spectrum model.keras --data train.npz --top 10 --density
        hesscli spectrum epoch-*.keras --data d.npz --top 1 --eigenvalues-only
        hesscli spectrum a.keras b.keras --data d.npz --matrix scale-free""",
    ),
    "stability": Page(
        "MODEL...",
        "Is the learning rate too high, and which is safe?",
        "data target loss batch_size optimizer learning_rate html",
        """Tell whether the learning rate of MODEL's optimiser is too high.

        It reads the optimiser and its state from the file, gives the ceiling that the curvature puts on the
        rate, and simulates training to find a rate that causes no spike. Several checkpoints give the course
        of a run against the edge of stability.""",
        """hesscli stability model.keras --data train.npz --batch-size 64
        hesscli stability model.h5 --optimizer sgd --learning-rate 0.1
        hesscli stability epoch-*.keras --data train.npz --html edge.html""",
    ),
    "approx": Page(
        "MODEL",
        "How good are the diagonal, Gauss-Newton and KFAC approximations?",
        "data target loss html",
        """Measure the diagonal, outer-product and inverse approximations against MODEL's exact Hessian.

        It also lists the weights that are cheapest to prune, by optimal brain damage and optimal brain
        surgeon, with the predicted and the actual change in loss.""",
        """hesscli approx model.h5
        hesscli approx model.keras --data train.npz --prune 20""",
    ),
    "prune": Page(
        "MODEL",
        "How many weights can be pruned, without retraining?",
        "data target loss validate sparsity output html",
        """Set most of MODEL's weights to zero, and repair the rest from the curvature.

        This is optimal brain surgeon in stages, at any size. The report gives the measured loss and accuracy
        beside those of pruning by magnitude: at one --sparsity, or without it along the whole curve.""",
        """hesscli prune model.keras --data train.npz --validate test.npz
        hesscli prune model.keras --data train.npz --sparsity 0.9 -o small.keras""",
    ),
    "posterior": Page(
        "MODEL",
        "How sure are the predictions? Laplace error bars.",
        "data target loss validate predict html",
        """Put error bars on the weights of MODEL, and on its predictions.

        The Laplace approximation serves any network, with a full, Kronecker-factored or last-layer covariance
        by its size. Held-out rows tune the error bars and check them. A dense regression network also gets
        ensemble learning, which is mean-field variational inference.""",
        """hesscli posterior model.h5 --validate val.npz --predict new.npz
        hesscli posterior model.h5 --fit --save fitted.h5
        hesscli posterior model.h5 --alpha 1 --beta 100 --predict new.csv""",
    ),
    "factor": Page(
        "DATA",
        "Which few hidden sources explain a table of data?",
        "sources drop standardize html",
        """Find a few hidden sources that explain the rows of DATA.

        Nonlinear factor analysis: ensemble learning (mean-field variational inference) of a tanh network
        whose inputs are unknown. DATA is a table or an array, with one row for each observation.""",
        """hesscli factor helix.csv --sources 1
        hesscli factor iris.csv --drop species --sources 2 --save decoder.h5""",
    ),
    "pack": Page(
        "MODEL",
        "How do I share a run? Model, loss and data in one file.",
        "data target loss output",
        """Write MODEL, its loss and its prepared data into one file.

        Later commands need no flags for that file. Layers that --layers leaves out are stored frozen.""",
        """hesscli pack model.keras --data iris.csv --target species -o packed.h5
        hesscli pack w.h5 --architecture a.json --data d.npz --loss mse -o p.h5""",
    ),
}
