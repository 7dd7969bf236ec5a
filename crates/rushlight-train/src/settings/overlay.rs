//! Settings that are left unsaid take the values of a stored run.

use clap::{Args, Command};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// Gives each field of `given` that is unsaid its `stored` value, unless one that stands in its place
/// is said, as `epochs` does for `steps`.
pub(crate) fn fill<T: Args + Serialize + DeserializeOwned>(given: &mut T, stored: &T) {
    let flags = T::augment_args(Command::new("settings"));
    let (said, stored) = (json!(given), json!(stored));
    let is_said = |name: &str| !is_unsaid(&said[name]);
    let excludes = |one, other| flags.get_arg_conflicts_with(one).contains(&other);
    let mut filled = said.clone();
    for (name, value) in stored.as_object().expect("settings are a struct") {
        let flag = flags.get_arguments().find(|flag| flag.get_id() == name.as_str());
        let mut others = flags.get_arguments().filter(|other| is_said(other.get_id().as_str()));
        let is_replaced =
            flag.is_some_and(|flag| others.any(|it| excludes(flag, it) || excludes(it, flag)));
        if !is_said(name) && !is_replaced {
            filled[name] = value.clone();
        }
    }
    *given = T::deserialize(filled).expect("both were of this type");
}

pub(crate) fn is_unsaid(value: &Value) -> bool {
    matches!(value, Value::Null | Value::Bool(false)) || value.as_array().is_some_and(Vec::is_empty)
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command};
    use serde_json::json;

    use crate::TrainSettings;

    #[test]
    fn each_flag_has_the_name_of_its_stored_setting() {
        let (flags, stored) =
            (TrainSettings::augment_args(Command::new("train")), json!(TrainSettings::default()));
        for flag in flags.get_arguments() {
            let name = flag.get_long().unwrap().replace('-', "_");
            assert!(flag.get_id() == name.as_str() && stored.get(&name).is_some(), "{name}");
        }
    }
}
