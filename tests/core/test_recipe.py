"""The operand configs that a Recipe resolves to."""

import copy
import pickle

import pytest

from mxnorm import Format, Recipe
from mxnorm.core.recipe import GemmConfig, OperandConfig

MXFP8, E5M2, MXFP4, NVFP4 = map(Format.get, ("mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4"))


@pytest.mark.parametrize("exact", [False, True])
def test_each_gemm_takes_its_operands_formats(exact):
    recipe = Recipe("mxfp8", "mxfp4", "mxfp8_e5m2", exact)
    assert recipe.fprop == GemmConfig(OperandConfig(MXFP8), OperandConfig(MXFP4), exact)
    assert recipe.dgrad == GemmConfig(OperandConfig(E5M2), OperandConfig(MXFP4), exact)
    assert recipe.wgrad == GemmConfig(OperandConfig(E5M2), OperandConfig(MXFP8), exact)


def test_without_a_gradient_format_the_backward_pass_transposes_the_fprop_operands():
    recipe = Recipe("mxfp8", "mxfp4", None)
    assert recipe.fprop == GemmConfig(OperandConfig(MXFP8), OperandConfig(MXFP4), False)
    assert recipe.dgrad == GemmConfig(OperandConfig(None), OperandConfig(MXFP4, is_transposed_fprop=True), False)
    assert recipe.wgrad == GemmConfig(OperandConfig(None), OperandConfig(MXFP8, is_transposed_fprop=True), False)


def test_only_the_fprop_input_has_row_scales():
    recipe, operand = Recipe("nvfp4", "nvfp4", "nvfp4"), OperandConfig(NVFP4)
    assert recipe.fprop == GemmConfig(OperandConfig(NVFP4, has_row_scale=True), operand, False)
    assert recipe.dgrad == recipe.wgrad == GemmConfig(operand, operand, False)


@pytest.mark.parametrize("format", [None, MXFP4, Format.get("fp8_block128"), Format.get("nvfp4", square=True)])
def test_other_input_formats_have_no_row_scales(format):
    assert Recipe(format, "nvfp4").fprop.a == OperandConfig(format, has_row_scale=False)


@pytest.mark.parametrize(("name", "grad_name"), [("nvfp4", "mxfp8"), ("fp8_block128", "fp8_block128")])
def test_the_gradient_format_of_a_named_recipe(name, grad_name):
    recipe = Recipe.get(name)
    assert recipe.dgrad.a.format == recipe.wgrad.a.format == Format.get(grad_name)
    assert recipe.dgrad.b.format == recipe.wgrad.b.format == Format.get(name)


@pytest.mark.parametrize("recipe", [Recipe(), Recipe("nvfp4", "mxfp4", None), Recipe(None, exact=True)], ids=str)
def test_a_decoded_or_copied_recipe_has_the_same_configs(recipe):
    for actual in (Recipe.from_code(recipe.code), copy.deepcopy(recipe), pickle.loads(pickle.dumps(recipe))):
        assert actual == recipe
        assert (actual.fprop, actual.dgrad, actual.wgrad) == (recipe.fprop, recipe.dgrad, recipe.wgrad)
