//! Writes `docs/reference/flags.md` from the flags' own help, and holds that page to it.

use clap::{Arg, Command, CommandFactory};
use expect_test::expect_file;

const START: &str = "# Flags

<!-- Generated from the flags' help by `UPDATE_EXPECT=1 cargo test -p rushlight-cli --lib`. -->

This page has what `rushlight COMMAND --help` prints. Each command's own flags come first, and then the groups that
commands share. [The command](command.md) has the rules that hold for all of them.
";

/// The flags under one heading of the help, each with the commands that take it.
struct Group {
    title: String,
    flags: Vec<([String; 3], Vec<String>)>,
}

/// The commands that do work, with their whole names, such as `bench train`.
fn commands(parent: &Command, prefix: &str) -> Vec<(String, Command)> {
    let mut found = Vec::new();
    for command in parent.get_subcommands().filter(|command| command.get_name() != "help") {
        let name = format!("{prefix}{}", command.get_name());
        if command.has_subcommands() {
            found.extend(commands(command, &format!("{name} ")));
        } else {
            found.push((name, command.clone()));
        }
    }
    found
}

/// The flag's spelling, its default and its meaning.
fn cells(flag: &Arg) -> [String; 3] {
    let help = flag.get_help().expect("each flag has help").to_string();
    let (meaning, default) = help.split_once(" [default: ").unwrap_or((&help, ""));
    let mut default = default.trim_end_matches(']').to_owned();
    let mut words = Vec::from_iter(flag.get_long().map(|long| format!("--{long}")));
    if flag.get_action().takes_values() {
        let choices = flag.get_possible_values();
        let choices = Vec::from_iter(choices.iter().map(|choice| choice.get_name()));
        match flag.get_value_names() {
            Some([name]) if choices.is_empty() => words.push(name.to_string()),
            _ => words.push(choices.join("|")),
        }
        if let [value] = flag.get_default_values() {
            default = value.to_string_lossy().into_owned();
        }
    }
    let cells = [format!("`{}`", words.join(" ")), default, meaning.to_owned()];
    cells.map(|cell| cell.replace('|', "\\|"))
}

fn group<'a>(groups: &'a mut Vec<Group>, title: &str) -> &'a mut Group {
    if !groups.iter().any(|group| group.title == title) {
        groups.push(Group { title: title.to_owned(), flags: Vec::new() });
    }
    groups.iter_mut().find(|group| group.title == title).unwrap()
}

fn page() -> String {
    let mut root = crate::Cli::command();
    root.build();
    let (mut page, mut groups) = (START.to_owned(), Vec::new());
    for (name, command) in commands(&root, "") {
        let (mut own, mut links) = (String::new(), Vec::new());
        for flag in command.get_arguments().filter(|flag| flag.get_id() != "help") {
            let cells = cells(flag);
            let Some(title) = flag.get_help_heading() else {
                own += &format!("| {} |\n", cells.join(" | "));
                continue;
            };
            let title = title.split(" (").next().unwrap();
            let link =
                format!("[{title}](#{})", title.to_lowercase().replace(',', "").replace(' ', "-"));
            if !links.contains(&link) {
                links.push(link);
            }
            let flags = &mut group(&mut groups, title).flags;
            match flags.iter_mut().find(|(known, _)| *known == cells) {
                Some((_, commands)) => commands.push(name.clone()),
                None => flags.push((cells, vec![name.clone()])),
            }
        }
        page += &format!("\n## `{name}`\n\n{}.\n", command.get_about().unwrap());
        page += &format!("\n| Flag | Default | Meaning |\n|---|---|---|\n{own}");
        if !links.is_empty() {
            page += &format!("\nIt also takes flags of these groups: {}.\n", links.join(", "));
        }
    }
    for Group { title, flags } in groups {
        page += &format!(
            "\n## {title}\n\n| Flag | Default | Meaning | Commands |\n|---|---|---|---|\n"
        );
        for (cells, commands) in flags {
            page += &format!("| {} | {} |\n", cells.join(" | "), commands.join(", "));
        }
    }
    page
}

#[test]
fn the_page_of_flags_is_the_commands_help() {
    expect_file!["../../../docs/reference/flags.md"].assert_eq(&page());
}
