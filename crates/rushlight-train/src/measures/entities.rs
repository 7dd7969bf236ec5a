//! The entities that a sentence's tags mark, by the lenient rules of CoNLL's script and `seqeval`.

use std::ops::Range;

/// A type, and its words.
pub(crate) type Entity<'a> = (&'a str, Range<usize>);

/// Where in an entity a tag puts its word, as `B`, `I`, `E` or `S`, and the entity's type. A tag with
/// no such prefix, such as `NOUN`, makes an entity of each word.
fn parse(tag: &str) -> Option<(char, &str)> {
    let (prefix, kind) = tag.split_once(['-', '_']).unwrap_or((tag, ""));
    match &*prefix.to_ascii_uppercase() {
        "O" if kind.is_empty() => None,
        "B" => Some(('B', kind)),
        "I" | "M" => Some(('I', kind)),
        "E" | "L" => Some(('E', kind)),
        "S" | "U" => Some(('S', kind)),
        _ => Some(('S', tag)),
    }
}

/// An `I` that continues nothing starts an entity.
pub(crate) fn entities<'a>(tags: impl IntoIterator<Item = &'a str>) -> Vec<Entity<'a>> {
    let (mut found, mut is_open) = (Vec::<Entity<'_>>::new(), false);
    for (word, tag) in tags.into_iter().enumerate() {
        let Some((place, kind)) = parse(tag) else {
            is_open = false;
            continue;
        };
        match found.last_mut() {
            Some((open, words)) if is_open && *open == kind && matches!(place, 'I' | 'E') => {
                words.end += 1
            }
            _ => found.push((kind, word..word + 1)),
        }
        is_open = matches!(place, 'B' | 'I');
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_scheme_gives_its_entities() {
        let of = |tags| entities(str::split(tags, ' '));
        assert_eq!(of("B-PER I-PER O B-LOC B-LOC"), [("PER", 0..2), ("LOC", 3..4), ("LOC", 4..5)]);
        assert_eq!(
            of("O I-PER I-PER I-LOC O I-LOC"),
            [("PER", 1..3), ("LOC", 3..4), ("LOC", 5..6)]
        );
        assert_eq!(
            of("S-A B-A E-A E-A B-a-b L-a-b"),
            [("A", 0..1), ("A", 1..3), ("A", 3..4), ("a-b", 4..6)]
        );
        assert_eq!(of("o b-per i-per"), [("per", 1..3)]);
        assert_eq!(of("NOUN NOUN O B I"), [("NOUN", 0..1), ("NOUN", 1..2), ("", 3..5)]);
    }
}
