//! Since version 5, a tokenizer's class in `transformers` overrides some steps of `tokenizer.json`.
//! A tuned model must have seen the ids that it will get there.

use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::whitespace::WhitespaceSplit;
use tokenizers::{ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

/// `GPT2Tokenizer` drops the step that sets digits apart, which SmolLM2's file has.
pub(super) fn as_gpt2(tokenizer: &mut Tokenizer) {
    use PreTokenizerWrapper::{ByteLevel, Digits, Sequence};
    if let Some(Sequence(steps)) = tokenizer.get_pre_tokenizer()
        && let &[Digits(_), ByteLevel(bytes)] = steps.as_ref()
    {
        tokenizer.with_pre_tokenizer(Some(bytes));
    }
}

/// `LlamaTokenizer` puts a space before the text if it has none, and only in its `legacy` form
/// after each special token too.
pub(super) fn as_llama(
    tokenizer: &mut Tokenizer,
    add_prefix_space: Option<bool>,
    legacy: Option<bool>,
) -> tokenizers::Result<()> {
    if matches!(tokenizer.get_model(), ModelWrapper::BPE(model) if model.byte_fallback) {
        let scheme = match (add_prefix_space, legacy) {
            (Some(false), _) => PrependScheme::Never,
            (_, Some(true)) => PrependScheme::Always,
            _ => PrependScheme::First,
        };
        tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
        tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
    }
    Ok(())
}

/// `XLMRobertaTokenizer` splits at white space first, so that none becomes a token.
pub(super) fn as_xlm_roberta(tokenizer: &mut Tokenizer, add_prefix_space: Option<bool>) {
    if matches!(tokenizer.get_model(), ModelWrapper::Unigram(_)) {
        let is_off = add_prefix_space == Some(false);
        let scheme = if is_off { PrependScheme::Never } else { PrependScheme::Always };
        let steps = vec![WhitespaceSplit.into(), Metaspace::new('▁', scheme, true).into()];
        tokenizer.with_pre_tokenizer(Some(Sequence::new(steps)));
    }
}
