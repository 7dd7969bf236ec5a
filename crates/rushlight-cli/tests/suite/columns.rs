//! A column that holds part of the example is used or refused, and the others are named.

use rushlight_models::testing::save_tiny_bert;
use serde_json::json;

use crate::chats::{dry_run, shown, with_plain_template};

#[test]
fn an_answer_is_found_beside_any_text() {
    let sandbox = with_plain_template();
    for header in
        ["message,reply", "text,response", "text,summary", "source,target", "article,highlights"]
    {
        sandbox.write("a.csv", format!("{header}\nq,a\n"));
        assert_eq!(shown(dry_run(&sandbox, "a.csv", "")), ["<user>q$<assistant>⟦a$⟧"], "{header}");
    }
}

#[test]
fn a_language_model_refuses_to_lose_part_of_a_row() {
    let sandbox = with_plain_template();
    let chat = json!([{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]);
    for (row, column, phrase) in [
        (json!({"prompt": "q", "completion": "a", "label": 0}), "label", "--task kto"),
        (json!({"conversations": chat, "kto_tag": "bad"}), "kto_tag", "bad answers"),
        (
            json!({"conversations": chat, "rejected": {"from": "gpt", "value": "b"}}),
            "rejected",
            "preference",
        ),
        (json!({"conversations": chat, "response": "b"}), "response", "--response-column"),
        (json!({"question": "q", "choices": [1, 2], "answer": "a"}), "choices", "--prompt-column"),
        (
            json!({"question": "q", "answer": "a", "Lösung": "first add the two"}),
            "Lösung",
            "only the",
        ),
        (json!({"question": "q", "A": "x", "answer": "A"}), "A", "--prompt-column"),
        (json!({"question": "q", "schema": "T (a)", "answer": "a"}), "schema", "--prompt-column"),
        (
            json!({"messages": [{"role": "user", "content": "4 or 5?"}], "answer": 4}),
            "answer",
            "only the",
        ),
        (json!({"prompt": "q", "completion": "a", "weight": 0}), "weight", "bad answers"),
    ] {
        sandbox.write("a.jsonl", row.to_string());
        let refusal = format!("a.jsonl, line 1: {column:?} would go unused in 1 of 1 rows");
        dry_run(&sandbox, "a.jsonl", "").fails(&[&refusal, phrase, &format!("--ignore {column}")]);
        let ignoring = dry_run(&sandbox, "a.jsonl", &format!("--ignore {column}"));
        if column == "answer" {
            // That row has no other.
            ignoring.fails(&["no answer of the assistant"]);
        } else {
            ignoring.succeeds();
        }
    }
}

#[test]
fn other_columns_are_named_in_one_line() {
    let sandbox = with_plain_template();
    sandbox.write(
        "a.csv",
        "id,date,source,problem,solution,answer,by\n1,3 Jan 2020,a book of sums,q,so 4,4,Ann Lee\n",
    );
    let ran = dry_run(&sandbox, "a.csv", "").succeeds();
    let line = r#"a.csv: not using the columns "id", "date", "source", "answer", "by""#;
    assert!(ran.stderr.lines().any(|it| it == line) && !ran.stderr.contains("warning"), "{ran:?}");
}

#[test]
fn a_classifier_reads_both_texts_of_a_pair_or_refuses_to_lose_one() {
    let sandbox = with_plain_template();
    save_tiny_bert(&sandbox.path("bert"), json!({}));
    for (header, is_usual) in [
        ("question,sentence", true),
        ("text,text_pair", true),
        ("premise,hypothesis", true),
        ("title,content", false),
        ("query,product_title", false),
    ] {
        sandbox.write("a.csv", format!("{header},label\nis it,it is,no\nwas it,it was,yes\n"));
        let (text, pair) = header.split_once(',').unwrap();
        for command in ["train --val-fraction 0 --dry-run", "eval", "predict"] {
            let command = format!("{command} --model bert --data a.csv --device cpu");
            let named = format!("{command} --text-column {text} --pair-column {pair}");
            let (ran, both) = (sandbox.run(&command), sandbox.run(&named).succeeds().stdout);
            let before_plan = |text: &str| text.split("memory on").next().unwrap().to_owned();
            if is_usual {
                assert_eq!(before_plan(&ran.succeeds().stdout), before_plan(&both));
            } else {
                ran.fails(&["--text-column", "--ignore"]);
            }
            let one = sandbox.run(&format!("{command} --text-column {pair}")).succeeds().stdout;
            assert_ne!(before_plan(&one), before_plan(&both));
        }
    }
}

#[test]
fn all_that_a_prompt_is_about_follows_it() {
    let sandbox = with_plain_template();
    for (header, flags) in [
        ("instruction,question,answer", ""),
        ("instruction,source,target", ""),
        ("question,context,answer", "--prompt-column question"),
    ] {
        sandbox.write("a.csv", format!("{header}\nq,c,a\n"));
        assert_eq!(
            shown(dry_run(&sandbox, "a.csv", flags)),
            ["<user>q\n\nc$<assistant>⟦a$⟧"],
            "{header}"
        );
    }
}

#[test]
fn the_better_answers_of_preferences_can_be_learned_alone() {
    let sandbox = with_plain_template();
    let [question, answer] = [("user", "q"), ("assistant", "a")]
        .map(|(role, text)| json!({"role": role, "content": text}));
    for row in [
        json!({"prompt": "q", "chosen": [question, answer], "rejected": [question]}),
        json!({"conversations": [question], "chosen": answer, "rejected": question}),
    ] {
        sandbox.write("a.jsonl", row.to_string());
        let rows = shown(dry_run(&sandbox, "a.jsonl", "--response-column chosen"));
        assert_eq!(rows, ["<user>q$<assistant>⟦a$⟧"]);
    }
}

#[test]
fn rows_of_several_sets_are_not_mixed() {
    let sandbox = with_plain_template();
    sandbox.write("a.csv", "prompt,response,split\nq,a,train\nr,b,test\n");
    dry_run(&sandbox, "a.csv", "").fails(&["line 3", "a file of its own", "--ignore split"]);
    sandbox.write("a.csv", "prompt,response,split\nq,a,test\nr,b,test\n");
    dry_run(&sandbox, "a.csv", "").succeeds();
}

#[test]
fn half_of_a_pair_and_chats_for_an_encoder_are_named_as_such() {
    let sandbox = with_plain_template();
    sandbox.write("a.csv", "prompt,chosen,rejcted\nq,a,b\n");
    dry_run(&sandbox, "a.csv", "").fails(&["need both", "--negative-column", "\"rejcted\""]);
    dry_run(&sandbox, "a.csv", "--response-column chosen --negative-column rejcted").succeeds();

    save_tiny_bert(&sandbox.path("bert"), json!({}));
    sandbox.write("a.jsonl", json!({"messages": [{"role": "user", "content": "q"}]}).to_string());
    sandbox
        .run("train --model bert --data a.jsonl --dry-run")
        .fails(&["\"messages\" holds chats", "give a language model"]);
    sandbox.write("a.csv", "conversation,x,y\nsome prose,1,2\n");
    sandbox.run("train --model bert --data a.csv --dry-run").fails(&["no columns are plainly"]);
}
