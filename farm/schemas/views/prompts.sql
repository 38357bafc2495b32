-- Every text that a model read, with its split and label.
-- Key: prompt_id
CREATE VIEW prompts AS
SELECT * REPLACE (extra::JSON AS extra) FROM stored.prompts;
