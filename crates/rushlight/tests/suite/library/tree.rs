use std::cell::{Cell, OnceCell};
use std::sync::Arc;

use rushlight::nn::{Entry, Registry, Visitor};

use super::*;

#[derive(Module)]
struct Relu;

#[derive(Module)]
enum Part {
    Norm(LayerNorm),
    Gated { gate: Parameter, r#in: Option<Linear> },
    Pair(Parameter, f32, Relu),
    Nothing,
}

#[derive(Module)]
struct Network<Head, Note> {
    parts: Vec<Part>,
    #[module(rename = "lm_head")]
    head: Head,
    boxed: Box<dyn Module>,
    absent: Option<Linear>,
    #[module(skip)]
    _skipped: (Linear, Note),
    width: usize,
    label: String,
}

/// Lists whatever it is given, without the checks of the derive or the registry.
struct Unchecked(Vec<(&'static str, Box<dyn rushlight::nn::Field>)>);

impl Module for Unchecked {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.0.iter().for_each(|(name, field)| visitor.field(name, &**field));
    }
}

#[test]
fn the_derive_lists_structs_enums_and_containers_depth_first() -> Result<()> {
    let device = testing::oracle();
    let scalar = || parameter(&[1.0], [], &device);
    let network = Network {
        parts: vec![
            Part::Norm(LayerNorm::new(2, &device)?),
            Part::Gated { gate: scalar(), r#in: Some(Linear::without_bias(2, 2, &device)?) },
            Part::Nothing,
            Part::Pair(scalar(), 0.5, Relu),
        ],
        head: Linear::without_bias(2, 5, &device)?,
        boxed: Box::new(Embedding::new(3, 2, &device)?),
        absent: None,
        _skipped: (Linear::new(1, 1, &device)?, ()),
        width: 2,
        label: "network".to_owned(),
    };
    let expected = "parts.0.weight parts.0.bias parts.1.gate parts.1.in.weight parts.3.0 \
                    lm_head.weight boxed.weight";
    assert_eq!(names(network.named_parameters()?).join(" "), expected);
    assert_eq!(network.num_parameters()?, 4 + 5 + 1 + 10 + 6);
    assert_eq!(names(network.tree()?.direct().entries()), ["parts", "lm_head", "boxed"]);
    Ok(())
}

#[test]
fn each_kind_is_listed_directly_and_recursively_and_found_by_path() -> Result<()> {
    let device = testing::oracle();
    let inner = Tracked::new(&device)?;
    let direct = inner.tree()?.direct();
    assert!(direct.parameters().is_empty());
    assert_eq!(names(direct.buffers()), ["mean", "cache"]);
    assert_eq!(names(direct.modules()), ["layer"]);

    let outer = [&inner];
    let tree = outer.tree()?;
    assert_eq!(names(tree.parameters()), ["0.layer.weight", "0.layer.bias"]);
    assert_eq!(names(tree.buffers()), ["0.mean", "0.cache"]);
    assert_eq!(names(tree.counters()), ["0.batches"]);
    assert_eq!(names(tree.flags()), ["0.warm"]);
    assert_eq!(names(tree.modules()), ["0", "0.layer"]);
    let weight = inner.layer.weight().id();
    assert!(matches!(tree.get("0.layer.weight"), Some(Entry::Parameter(p)) if p.id() == weight));
    for path in ["", "0.", "1", "layer", "0.layer.weight.data"] {
        assert!(tree.get(path).is_none(), "{path}");
    }
    Ok(())
}

#[test]
fn a_registry_gives_the_tree_of_a_derived_struct() -> Result<()> {
    let derived = Tracked::new(&testing::oracle())?;
    let mut registry = Registry::new();
    registry.insert("layer", derived.layer.clone())?;
    registry.insert("mean", derived.mean.clone())?;
    registry.insert("cache", derived.cache.clone())?;
    registry.insert("batches", derived.batches.clone())?;
    registry.insert("warm", derived.warm.clone())?;
    assert_eq!(
        registry.tree()?.to_string().replace("Registry", "Tracked"),
        derived.tree()?.to_string()
    );
    assert_eq!(registry.get::<Linear>("layer").unwrap().weight().id(), derived.layer.weight().id());
    assert!(registry.get::<Buffer>("layer").is_none() && registry.get::<Linear>("other").is_none());
    Ok(())
}

#[test]
fn the_summary_shows_every_entry_and_the_totals() -> Result<()> {
    let tracked = Tracked::new(&testing::oracle())?;
    tracked.freeze("layer.bias")?;
    let expected = "\
Vec<&Tracked>
  0: Tracked
    layer: Linear
      weight: f32 [3, 2]
      bias: f32 [3], frozen
    mean: f32 [3], buffer
    cache: i64 [2], buffer, not saved
    batches: 0
    warm: false
  1: same as 0
9 parameters, 6 trainable";
    assert_eq!(vec![&tracked, &tracked].tree()?.to_string(), expected);
    Ok(())
}

#[test]
fn empty_dotted_and_repeated_names_are_errors_that_name_them() -> Result<()> {
    for name in ["", "a.b"] {
        let quoted = format!("{name:?}");
        assert_error(Registry::new().insert(name, Relu), &[&quoted]);
        assert_error([Unchecked(vec![(name, Box::new(Relu))])].tree(), &[&quoted, "`0`"]);
    }
    let mut registry = Registry::new();
    registry.insert("count", Counter::new(1))?;
    assert_error(registry.insert("count", Relu), &["\"count\" is used twice"]);
    assert_eq!(names(registry.tree()?.counters()), ["count"]);
    let twice = Unchecked(vec![("x", Box::new(Flag::new(true))), ("x", Box::new(Relu))]);
    assert_error(twice.num_parameters(), &["\"x\" is used twice in the root"]);
    Ok(())
}

#[test]
fn tied_leaves_and_shared_children_are_listed_once_with_aliases() -> Result<()> {
    let shared = Arc::new(Tracked::new(&testing::oracle())?);
    let mut model = Registry::new();
    model.insert("encoder", shared.clone())?;
    model.insert("decoder", shared.clone())?;
    model.insert("head", Linear::from_parameters(shared.layer.weight().clone(), None)?)?;
    model.insert("mean", shared.mean.clone())?;
    let tree = model.tree()?;
    assert_eq!(names(tree.parameters()), ["encoder.layer.weight", "encoder.layer.bias"]);
    assert_eq!(names(tree.buffers()), ["encoder.mean", "encoder.cache"]);
    assert_eq!(model.num_parameters()?, 9);
    let aliases =
        [("decoder", "encoder"), ("head.weight", "encoder.layer.weight"), ("mean", "encoder.mean")];
    assert_eq!(tree.aliases(), aliases.map(|(alias, first)| (alias.to_owned(), first.to_owned())));
    assert!(matches!(tree.get("decoder.layer.bias"), Some(Entry::Parameter(_))));
    Ok(())
}

#[test]
fn modules_at_one_address_are_not_taken_for_each_other() -> Result<()> {
    let nested = [[[Linear::new(1, 1, &testing::oracle())?]]];
    assert_eq!(names(nested.named_parameters()?), ["0.0.0.weight", "0.0.0.bias"]);
    assert_eq!(names([Relu, Relu].tree()?.modules()), ["0", "1"]);
    Ok(())
}

#[derive(Default)]
struct Link<'a> {
    next: OnceCell<[&'a Link<'a>; 2]>,
    visits: Cell<usize>,
}

impl Module for Link<'_> {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.visits.set(self.visits.get() + 1);
        if let Some([left, right]) = self.next.get() {
            visitor.field("left", left);
            visitor.field("right", right);
        }
    }
}

#[test]
fn a_cycle_is_an_error_and_hangs_nothing() {
    let (first, second) = (Link::default(), Link::default());
    first.next.get_or_init(|| [&second; 2]);
    second.next.get_or_init(|| [&first; 2]);
    assert_error(first.tree(), &["`left.left`", "cycle"]);
    first.eval();
}

#[test]
fn a_deep_tree_with_countless_paths_visits_each_module_once() -> Result<()> {
    let links: Vec<Link> = (0..50_000).map(|_| Link::default()).collect();
    for pair in links.windows(2) {
        pair[0].next.get_or_init(|| [&pair[1]; 2]);
    }
    assert_eq!(links[0].num_parameters()?, 0);
    links[0].eval();
    assert!(links.iter().all(|link| link.visits.get() == 2));
    Ok(())
}

#[test]
fn freezing_selects_by_path_pattern_and_alias() -> Result<()> {
    let device = testing::oracle();
    let layers: Vec<Linear> = (0..11).map(|_| Linear::new(1, 1, &device)).collect::<Result<_>>()?;
    let model: [&dyn Module; 2] = [&layers, &layers[2]];
    let frozen_by = |pattern| -> Result<Vec<String>> {
        model.unfreeze("*")?;
        model.freeze(pattern)?;
        let all = model.named_parameters()?.into_iter();
        Ok(names(all.filter(|(_, parameter)| !parameter.is_trainable()).collect()))
    };
    assert_eq!(frozen_by("0.1")?, ["0.1.weight", "0.1.bias"]);
    assert_eq!(frozen_by("*.1*.bias")?, ["0.1.bias", "0.10.bias"]);
    assert_eq!(frozen_by("1.bias")?, ["0.2.bias"]);
    assert_eq!(frozen_by("1")?, ["0.2.weight", "0.2.bias"]);
    assert_error(frozen_by("*.gamma"), &["no parameter matches `*.gamma`", "`0.0.weight`"]);

    model.freeze("*.weight")?;
    let gradients = layers[0].forward(&floats(&[1.0], [1, 1], &device)).sum().backward();
    assert!(gradients.get(layers[0].weight()).is_none());
    assert!(gradients.get(layers[0].bias().unwrap()).is_some());
    Ok(())
}

#[test]
fn moving_and_converting_keep_values_ties_and_freezing() {
    on_every_device(|device| {
        let tracked = Tracked::new(&testing::oracle())?;
        let head = Linear::from_parameters(tracked.layer.weight().clone(), None)?;
        let model: [&dyn Module; 2] = [&tracked, &head];
        model.freeze("0.layer.bias")?;
        let before = model.state_dict()?;
        model.to_device(device)?;
        assert_eq!(model.state_dict()?, before);
        assert!(head.weight().device() == *device && tracked.cache.tensor().device() == device);

        model.to_dtype(DType::BF16)?;
        let rounded = before.get("0.layer.weight", device).unwrap().to(DType::BF16);
        assert_eq!(head.weight().tensor().to_bytes()?, rounded.to_bytes()?);
        assert_eq!(tracked.mean.tensor().dtype(), DType::BF16);
        assert_eq!(tracked.cache.tensor().dtype(), DType::I64);
        assert!(head.weight().is_trainable() && !tracked.layer.bias().unwrap().is_trainable());
        assert_error(model.to_dtype(DType::I32), &["i32"]);
        Ok(())
    });
}
