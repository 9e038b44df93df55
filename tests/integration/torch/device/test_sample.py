"""Some of the tests of the PyTorch integration, run again with every tensor sent down the device path."""

# ruff: noqa: F401
import pytest
from integration.torch.test_evaluation import (
    test_a_program_that_exits_at_a_bad_loss_is_diagnosed,
    test_an_evaluation_is_diagnosed,
    test_masked_logits_are_healthy,
    test_rows_that_the_program_leaves_out_are_healthy,
)
from integration.torch.test_loops import (
    test_a_bad_gradient_early_in_a_long_accumulation_is_named,
    test_a_bad_loss_with_finite_gradients_is_not_excused_by_other_work_on_gradients,
    test_a_constraint_after_the_step_is_blamed_for_its_own_nan,
    test_a_fault_is_named,
    test_a_healthy_loop_is_bit_identical,
    test_a_learning_rate_that_turns_nan_is_named,
    test_a_step_that_the_program_discards_is_no_fault,
    test_gradients_that_the_program_mends_give_a_warning,
    test_infinities_that_a_parameter_holds_on_purpose_are_healthy,
)
from integration.torch.test_silent import (
    test_a_clip_inside_the_optimizer,
    test_a_clip_whose_norm_overflows,
    test_a_divergence_only_warns_while_it_is_finite,
    test_a_parameter_frozen_by_its_optimizers_state,
    test_a_running_variance_that_overflows,
    test_buffers_with_deliberate_infinities_are_healthy,
    test_statistics_that_a_discarded_batch_has_poisoned,
)

pytestmark = pytest.mark.usefixtures("switch")
